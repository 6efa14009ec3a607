"""The devices that jobs ask for."""

from dataclasses import dataclass

from trainer.config import EvaluationConfig, RunConfig

QUEUES = ("train", "rollouts", "control")


@dataclass(frozen=True)
class Need:
    """Devices on one worker."""

    queue: str
    device: str = "cpu"
    """`cpu`, `cuda`, `auto` or `control`."""
    gpus: int = 1
    slots: int = 1
    """What stands in for `gpus` on a CPU."""
    vllm: bool = False
    is_node: bool = False
    """The nodes of one learner go to different workers."""

    def count(self, kind: str) -> int:
        return self.gpus if kind == "cuda" else self.slots


CONTROL = Need("control", "control")
"""For short jobs that someone is waiting for, which must not queue behind runs."""


def needs_of(config: RunConfig | EvaluationConfig) -> list[Need]:
    """What must be free at once: the run's own process, its learner's other nodes, and its first collector."""
    if isinstance(config, EvaluationConfig):
        return [sampler_need(config)]
    engine, processes = config.engine, config.learner.processes
    node = Need("train", config.device, processes, processes, is_node=True)
    others = [node] * (config.learner.nodes - 1)
    if config.placement == "separate":
        return [node, *others, sampler_need(config)]
    gpus = processes + (engine.vllm.tensor_parallel if engine.server_has_own_devices else 0)
    return [Need("train", config.device, gpus, processes, engine.needs_vllm_installed, is_node=True), *others]


def sampler_need(config: RunConfig | EvaluationConfig) -> Need:
    engine = config.engine
    if engine.vllm.urls:
        return Need("rollouts")
    return Need("rollouts", config.device, engine.vllm.tensor_parallel, vllm=engine.needs_vllm_installed)
