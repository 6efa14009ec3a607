"""The sampling half of a run, from the learner's side: engines, weight sync, evaluation and group selection."""
