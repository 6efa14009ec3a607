"""What each of a step's metrics means. The run page, the API's schema and the docs all read this table."""

from typing import Literal, NamedTuple


class Metric(NamedTuple):
    title: str
    meaning: str
    unit: Literal["number", "share", "count", "seconds", "mebibytes"] = "number"
    series: bool = False
    """Whether its value is a mapping from names to numbers, in place of one number."""


# A value is null where a step has nothing to measure, as a wholly flat step has no logprob gap.
STEP_METRICS = {
    "reward_mean": Metric("Reward", "The mean reward of scored rollouts, replaced groups included."),
    "reward_std": Metric("Reward spread", "The standard deviation within a group, averaged over groups."),
    "components": Metric("Reward components", "Each reward function's mean, unweighted.", series=True),
    "component_errors": Metric("Reward errors", "Rollouts on which a reward failed.", "count", True),
    "crashes": Metric("Crashes", "Rollouts whose agent, verifier or tool crashed, by cause.", "count", True),
    "logged": Metric("Logged by rewards", "Means of what rewards passed to `log_metric`.", series=True),
    "flat_share": Metric("Flat groups", "The share of groups with zero reward variance.", "share"),
    "partnered_share": Metric(
        "Turns compared", "Under `credit: turn`, those that shared a state with another rollout.", "share"
    ),
    "groups_replaced": Metric("Groups replaced", "Flat groups that dynamic sampling replaced.", "count"),
    "rollouts": Metric("Rollouts", "Rollouts that the step consumed.", "count"),
    "unscored": Metric("Unscored", "Rollouts without a reward.", "count"),
    "retries": Metric("Retries", "Rollouts retried after a failure of their environment.", "count"),
    "environment_reward": Metric("Reward by environment", "In a run that mixes environments.", series=True),
    "environment_groups": Metric("Groups by environment", "How many the step consumed.", "count", True),
    "environment_flat_share": Metric(
        "Flat groups by environment", "The share with equal rewards.", "share", True
    ),
    "environment_unscored": Metric("Unscored by environment", "Rollouts without a reward.", "count", True),
    "environment_length": Metric("Length by environment", "Sampled tokens in a rollout.", series=True),
    "traces_mean": Metric("Traces", "Token sequences (traces) in a rollout, on average."),
    "traces_dropped": Metric("Traces left out", "Sequences longer than `max_trace_tokens`.", "count"),
    "length_mean": Metric("Length", "Completion length: the mean generated tokens in a rollout."),
    "length_max": Metric("Longest rollout", "The most generated tokens in a rollout.", "count"),
    "stop_reasons": Metric(
        "Stop reasons", "The share of rollouts that ended for each reason.", "share", True
    ),
    "loss": Metric("Loss", "The objective. 0 if all of the step's groups are flat."),
    "grad_norm": Metric("Gradient norm", "Before clipping. 0 if all of the step's groups are flat."),
    "learning_rate": Metric("Learning rate", "As the schedule set it for this step."),
    "entropy": Metric("Entropy", "Of the policy at trained tokens, in nats."),
    "kl": Metric("KL to the reference", "The KL penalty's estimate, before `loss.kl_beta`."),
    "clipped_share": Metric(
        "Clipped or masked", "The share of trained tokens that the loss clipped or masked.", "share"
    ),
    "logprob_gap": Metric("Logprob gap", "Training-inference mismatch: the mean absolute difference."),
    "staleness_mean": Metric("Mean staleness", "How many steps off-policy the groups were, on average."),
    "staleness_max": Metric("Staleness", "How many steps off-policy the oldest group was.", "count"),
    "collectors": Metric("Collectors", "Active rollout workers, under `placement: separate`.", "count"),
    "groups_lost": Metric("Groups lost", "Groups that a collector left unfinished.", "count"),
    "tokens_per_second": Metric("Tokens per second", "The batch's generated tokens, over its wall time."),
    "tokens_trained": Metric(
        "Tokens trained", "Sampled tokens that the learner computed a loss for.", "count"
    ),
    "tokens_computed": Metric("Tokens computed", "The batch's tokens with prefix sharing.", "count"),
    "tokens_dense": Metric("Tokens as dense rows", "The batch's tokens without prefix sharing.", "count"),
    "packing_saved_share": Metric(
        "Saved by packing", "The share of tokens saved by prefix sharing.", "share"
    ),
    "images_encoded": Metric(
        "Images encoded",
        "Passes of the vision encoder in the training process, evaluations included.",
        "count",
    ),
    "flops": Metric("Training FLOPs", "The model FLOPs that the learner spent."),
    "flops_dense": Metric("Training FLOPs as dense rows", "The FLOPs without prefix sharing."),
    "mfu": Metric("Model FLOPs utilisation", "MFU: training FLOP/s over the device's peak rate.", "share"),
    "step_seconds": Metric("Step time", "Wall time since the step before, waiting included.", "seconds"),
    "phase_seconds": Metric("Time by phase", "Where the step's wall time went.", "seconds", True),
    "train_seconds": Metric("Training time", "The sum of step times. `max_minutes` limits it.", "seconds"),
    "peak_memory_mb": Metric("Peak memory", "Peak VRAM so far, or on a CPU the process's RAM.", "mebibytes"),
}
