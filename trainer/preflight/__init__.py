"""A short trial of a run before it is launched. `run` plays it, and the other modules read the results."""
