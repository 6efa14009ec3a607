"""Decides what a step trains, and each token's weight, before anything is packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rollouts.traces import traces
from rollouts.types import Call, Group, Rollout
from trainer.algorithm.advantages import advantages, is_flat, turn_terms
from trainer.config import RunConfig


@dataclass(frozen=True, eq=False)
class Sample:
    """A call that carries loss."""

    call: Call
    rollout: int
    """Tells the step's rollouts apart."""
    advantage: float
    weight: float
    """What each of its tokens' losses is multiplied by: the reduction's denominators, over the whole step."""


@dataclass(frozen=True)
class Batch:
    samples: list[Sample]
    """Empty on a wholly flat step."""
    flat: set[int]
    traces_dropped: int
    partnered_share: float | None = None
    """Under `credit: turn`, of the turns that had another to be compared with."""


def make_batch(groups: Sequence[Group], config: RunConfig) -> Batch:
    """Also records its decisions on the rollouts: their and their turns' `advantage`, and calls' `trained`."""
    by_group = advantages([group.rollouts for group in groups], config.advantage)
    for group, values in zip(groups, by_group, strict=True):
        for rollout, advantage in zip(group.rollouts, values, strict=True):
            rollout.advantage = advantage
    partnered = _credit_turns(groups, config) if config.advantage.credit == "turn" else None
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    traces_dropped = sum(_leave_out_calls(rollout, config) for rollout in rollouts)
    counted = [(rollout, tokens) for rollout in rollouts if (tokens := _trained_tokens(rollout))]
    flat = {group.id for group in groups if is_flat(group.rollouts, config.advantage)}
    if not config.loss.needs_rewards:
        return Batch(samples_of(counted, config), set(), traces_dropped)
    return Batch(
        samples_of(counted, config) if len(flat) < len(groups) else [], flat, traces_dropped, partnered
    )


def _credit_turns(groups: Sequence[Group], config: RunConfig) -> float | None:
    terms = list(turn_terms([group.rollouts for group in groups], config.advantage))
    for rollout, call, term in terms:
        call.advantage = (rollout.advantage or 0.0) + (term or 0.0)
    return fmean(term is not None for _, _, term in terms) if terms else None


def samples_of(counted: Sequence[tuple[Rollout, int]], config: RunConfig) -> list[Sample]:
    """From every rollout that counts in the denominators, each with its number of trained tokens."""
    loss, all_tokens = config.loss, sum(tokens for _, tokens in counted)
    samples = []
    for index, (rollout, tokens) in enumerate(counted):
        denominator = {
            "token": all_tokens,
            "rollout": len(counted) * tokens,
            "constant": len(counted) * (loss.length or config.sampling.max_tokens),
        }[loss.reduction]
        for call in (call for call in rollout.calls if call.trained):
            advantage = (rollout.advantage or 0.0) if call.advantage is None else call.advantage
            if advantage or loss.kl_beta or not loss.needs_rewards:  # Else its gradient is exactly zero.
                samples.append(Sample(call, index, advantage, 1 / denominator))
    return samples


def _leave_out_calls(rollout: Rollout, config: RunConfig) -> int:
    """Clears `trained` where a call must carry no loss. Returns how many traces were too long."""
    is_finished = rollout.stop_reason not in ("error", "timeout")
    usable = rollout.reward is not None if config.loss.needs_rewards else is_finished
    chains = traces(rollout.calls) if usable and not (config.drop_truncated and rollout.truncated) else []
    limit = config.max_trace_tokens
    short = [chain for chain in chains if limit is None or len(rollout.calls[chain[-1]].ids) <= limit]
    kept = {index for chain in short for index in chain}
    for index, call in enumerate(rollout.calls):
        call.trained = call.trained and index in kept
    return len(chains) - len(short)


def _trained_tokens(rollout: Rollout) -> int:
    return sum(len(call.output_ids) for call in rollout.calls if call.trained)
