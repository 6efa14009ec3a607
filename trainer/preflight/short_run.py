"""The short run that stands in for a long one, and what it therefore cannot show."""

from trainer.config import RunConfig
from trainer.config.sections import CheckpointConfig

STEPS = 2
"""The second is the first that holds the optimizer's state, samples from updated weights, and is warm."""
MOST_ROLLOUTS = 64
FEWEST_GROUPS = 2


def trial_of(config: RunConfig) -> RunConfig:
    """It fits the devices of the run's own process."""
    engine, learner = config.engine, config.learner.model_copy(update={"nodes": 1})
    if config.placement == "separate" and not engine.vllm.urls:
        # The collectors' devices are not here, and their vLLM may not be.
        vllm = engine.vllm.model_copy(update={"tensor_parallel": 1, "memory_share": None})
        engine = engine.model_copy(
            update={"kind": "torch" if engine.kind == "torch" else "auto", "vllm": vllm}
        )
    if learner.ranks == 1 or not (engine.vllm.urls or engine.server_has_own_devices):
        learner = learner.model_copy(update={"strategy": "ddp"})
    steady = {"schedule": "constant", "warmup_steps": 0, "final_ratio": 0.0}
    changes = {
        "steps": STEPS,
        "epochs": None,
        "max_minutes": None,
        "groups_per_step": min(
            config.groups_per_step, max(FEWEST_GROUPS, MOST_ROLLOUTS // config.group_size)
        ),
        "max_staleness": 0,  # So that the logprob gap holds no drift.
        "flat_groups": "skip",
        "max_refills": RunConfig.model_fields["max_refills"].default,
        "max_flat_steps": STEPS + 1,
        "optimizer": config.optimizer.model_copy(update=steady),
        "placement": "colocated",
        "collectors": 1,
        "engine": engine,
        "learner": learner,
        "checkpoints": CheckpointConfig(every=None),
    }
    return config.model_copy(update=changes)


def not_checked(config: RunConfig) -> list[str]:
    trial = trial_of(config)
    limits = {
        f"Whether the model learns, or the reward can be gamed: {STEPS} steps show neither.": True,
        "Evaluations and checkpoints: no held-out task was played, and nothing was saved.": True,
        "Later steps, whose replies may be longer and so take more memory and time.": True,
        f"A whole step of {config.groups_per_step} groups: it took {trial.groups_per_step}. "
        "The sampler's cache grows with the rollouts in flight.": (
            trial.groups_per_step < config.groups_per_step
        ),
        "Sampling ahead of training: its steps were synchronous. Under `max_staleness` the logprob gap "
        "also holds real drift, and more rollouts are in flight.": config.max_staleness > 0,
        "Separate collectors, their workers and their engine: it sampled on the learner's devices.": (
            config.placement == "separate"
        ),
        "The learner's other nodes, and the network between them.": config.learner.nodes > 1,
        "Sharding: each process held the whole model, which takes more memory than the run will.": (
            trial.learner.strategy != config.learner.strategy
        ),
        "The memory of the learner's processes other than the first.": config.learner.processes > 1,
    }
    return [text for text, applies in limits.items() if applies]
