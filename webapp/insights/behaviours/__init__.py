"""Emerging behaviour: what a run's rollouts do more and more often, and which reward pushes it."""
