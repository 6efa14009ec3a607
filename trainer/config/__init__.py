"""A run's settings. Nothing here loads torch, so the web server and the command line can validate them."""

from trainer.config.run import EvaluationConfig, RunConfig

__all__ = ["EvaluationConfig", "RunConfig"]
