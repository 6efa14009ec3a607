"""From a dataset's rows to tasks and their opening messages."""
