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
    "reward_mean": Metric("Reward", "The mean over scored rollouts, those of replaced groups included."),
    "reward_std": Metric("Reward spread", "The standard deviation within a group, averaged over groups."),
    "components": Metric("Reward components", "Each component's mean, before its weight.", series=True),
    "component_errors": Metric("Reward errors", "Rollouts on which a component failed.", "count", True),
    "logged": Metric("Logged by rewards", "Means of what rewards passed to `log_metric`.", series=True),
    "flat_share": Metric("Flat groups", "The share of groups whose rewards were all equal.", "share"),
    "groups_replaced": Metric("Groups replaced", "Flat groups whose places were refilled.", "count"),
    "rollouts": Metric("Rollouts", "Rollouts that the step consumed.", "count"),
    "unscored": Metric("Unscored", "Rollouts without a reward.", "count"),
    "retries": Metric("Retries", "Rollouts played again after a fault of their environment.", "count"),
    "environment_reward": Metric("Reward by environment", "In a run that mixes environments.", series=True),
    "environment_groups": Metric("Groups by environment", "How many the step consumed.", "count", True),
    "environment_flat_share": Metric(
        "Flat groups by environment", "The share with equal rewards.", "share", True
    ),
    "environment_unscored": Metric("Unscored by environment", "Rollouts without a reward.", "count", True),
    "environment_length": Metric("Length by environment", "Sampled tokens in a rollout.", series=True),
    "traces_mean": Metric("Traces", "Traces in a rollout, on average."),
    "traces_dropped": Metric("Traces left out", "Traces over `max_trace_tokens`.", "count"),
    "length_mean": Metric("Length", "Sampled tokens in a rollout, on average."),
    "length_max": Metric("Longest rollout", "The most sampled tokens in a rollout.", "count"),
    "stop_reasons": Metric(
        "Stop reasons", "The share of rollouts that ended for each reason.", "share", True
    ),
    "loss": Metric("Loss", "The objective. 0 on a wholly flat step."),
    "grad_norm": Metric("Gradient norm", "Before clipping. 0 on a wholly flat step."),
    "learning_rate": Metric("Learning rate", "As the schedule set it for this step."),
    "entropy": Metric("Entropy", "Of the policy at trained tokens, in nats."),
    "kl": Metric("KL to the reference", "The estimate that `loss.kl_beta` weighs."),
    "clipped_share": Metric(
        "Clipped or masked", "The share of trained tokens that the loss held back.", "share"
    ),
    "logprob_gap": Metric("Logprob gap", "The mean absolute difference between sampler and learner."),
    "staleness_mean": Metric("Mean staleness", "The mean age of the step's groups, in versions."),
    "staleness_max": Metric("Staleness", "The age of the step's oldest group, in versions.", "count"),
    "collectors": Metric("Collectors", "How many were at work, under `placement: separate`.", "count"),
    "groups_lost": Metric("Groups lost", "Groups whose collector ended before they did.", "count"),
    "tokens_per_second": Metric("Tokens per second", "Sampled tokens consumed, over the step's wall time."),
    "tokens_trained": Metric(
        "Tokens trained", "Sampled tokens that the learner computed a loss for.", "count"
    ),
    "tokens_computed": Metric("Tokens computed", "Nodes of the step's prefix trees.", "count"),
    "tokens_dense": Metric("Tokens as dense rows", "What one row for each call would have had.", "count"),
    "packing_saved_share": Metric("Saved by packing", "The share of dense tokens never computed.", "share"),
    "flops": Metric("Training FLOPs", "The model FLOPs that the learner spent."),
    "flops_dense": Metric("Training FLOPs as dense rows", "What one row for each call would have cost."),
    "mfu": Metric("Model FLOPs utilisation", "FLOPs in the learner's time, over the device's peak.", "share"),
    "step_seconds": Metric("Step time", "Wall time since the step before, waiting included.", "seconds"),
    "phase_seconds": Metric("Time by phase", "Where the step's wall time went.", "seconds", True),
    "train_seconds": Metric("Training time", "Step times so far, which `max_minutes` limits.", "seconds"),
    "peak_memory_mb": Metric("Peak memory", "Of the GPU, or else of the process, so far.", "mebibytes"),
}
