"""What a learner on several GPUs or nodes needs beyond a single process."""
