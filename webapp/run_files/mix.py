"""The limits of a mix. The command line checks them too, without loading Django."""

from pydantic import Field

from rollouts.schema import Settings

MAX_ENVIRONMENTS = 32


class Weighted(Settings):
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    """Its share of the run's groups, relative to the others' weights."""
