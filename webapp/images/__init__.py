"""Images of datasets and rollouts, each stored once in its project."""
