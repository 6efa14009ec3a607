"""Plays groups of rollouts, as far ahead of the learner as staleness allows."""
