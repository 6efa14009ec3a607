"""How the learner is spread over devices."""

from typing import Literal

from pydantic import Field

from rollouts.schema import Settings


class LearnerConfig(Settings):
    """How many processes share a step's work. The update is the same however many there are."""

    processes: int = Field(1, ge=1, le=64)
    """Processes on each node, with a device each."""
    nodes: int = Field(1, ge=1, le=256)
    """Workers that take part."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp` each process holds the whole model; `fsdp` shards its layers and their optimizer state."""

    @property
    def ranks(self) -> int:
        return self.processes * self.nodes
