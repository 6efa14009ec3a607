"""What any long-running process here needs: progress reports, wake-ups, retries and subprocesses."""
