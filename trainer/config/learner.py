"""How the learner is spread over devices."""

from typing import Literal

from pydantic import Field

from rollouts.schema import Settings


class LearnerConfig(Settings):
    """Multi-GPU and multi-node training. The update is the same on any number of processes."""

    processes: int = Field(1, ge=1, le=64)
    """Training processes (ranks) on each node, with one GPU or CPU slot each."""
    nodes: int = Field(1, ge=1, le=256)
    """The number of workers (nodes) that take part."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp` each process holds the whole model; `fsdp` shards its layers and their optimizer state."""

    @property
    def ranks(self) -> int:
        return self.processes * self.nodes
