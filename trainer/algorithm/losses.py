"""Every objective, as the loss of single tokens. Reductions are weights that `batch` has fixed beforehand.

p is the sampled token's probability under the policy, q under the sampler, and the ratio is p / q.
To add an objective, register a function for its settings class.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.config.loss import Cispo, Clipped, Distill, Dppo, Objective, Sapo, ScoreCentering, Sft

MIN_REST = 1e-12
MAX_LOG_RATIO = 40
"""Far beyond any clip. It keeps `exp` finite, so that a held-back token's gradient is 0 and not NaN."""


@dataclass
class Tokens:
    """Sampled tokens and all that an objective may ask about them. Tensors have an entry for each token."""

    distributions: Tensor
    """[rows, vocabulary]: the policy's logprobs. Tokens with the same prefix share a row."""
    rows: Tensor
    ids: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    """[tokens, k]: the sampler's likeliest tokens, in order."""
    rollout_log_ratios: Tensor
    """The mean log ratio of each token's whole rollout, for a loss that `needs_rollout_ratios`."""
    reference_logprobs: Tensor | None = None
    teacher_distributions: Tensor | None = None

    def __post_init__(self) -> None:
        self.logprobs = self.distributions[self.rows, self.ids]
        self.ratio = _exp(self.logprobs - self.sampler_logprobs)

    def logprobs_of(self, ids: Tensor) -> Tensor:
        return self.distributions[self.rows[:, None], ids]


class Losses(NamedTuple):
    values: Tensor
    held_back: Tensor | None = None
    """Which tokens were clipped, capped or masked."""


def token_losses(config: Objective, tokens: Tokens) -> Losses:
    losses = objective(config, tokens)
    if not config.kl_beta:
        return losses
    return losses._replace(values=losses.values + config.kl_beta * reference_kl(tokens))


def reference_kl(tokens: Tokens) -> Tensor:
    assert tokens.reference_logprobs is not None
    difference = tokens.reference_logprobs - tokens.logprobs
    return tokens.ratio * (_exp(difference) - difference - 1)


@functools.singledispatch
def objective(config: Objective, tokens: Tokens) -> Losses:
    raise NotImplementedError(config.name)


@objective.register
def _clipped(config: Clipped, tokens: Tokens) -> Losses:
    ratio = tokens.ratio
    if config.needs_rollout_ratios:  # The rollout's value, with this token's share of its gradient.
        ratio = _exp(tokens.rollout_log_ratios + tokens.logprobs - tokens.logprobs.detach())
    capped = ratio.clamp(max=config.delta or math.inf) * tokens.advantages
    clipped = ratio.clamp(1 - config.epsilon_low, 1 + config.epsilon_high) * tokens.advantages
    gain = torch.minimum(capped, clipped)
    return Losses(-gain, gain != ratio * tokens.advantages)


@objective.register
def _cispo(config: Cispo, tokens: Tokens) -> Losses:
    weight = tokens.ratio.detach().clamp(max=config.ratio_cap)
    return Losses(-weight * tokens.advantages * tokens.logprobs, tokens.ratio > config.ratio_cap)


@objective.register
def _sapo(config: Sapo, tokens: Tokens) -> Losses:
    tau = torch.full_like(tokens.ratio, config.tau_negative).masked_fill(
        tokens.advantages > 0, config.tau_positive
    )
    return Losses(-tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1)))


@objective.register
def _dppo(config: Dppo, tokens: Tokens) -> Losses:
    with torch.no_grad():
        divergence = _divergence(config, tokens)
        rose_too_far = (tokens.ratio > 1) & (divergence > config.threshold_high)
        fell_too_far = (tokens.ratio < 1) & (divergence > config.threshold_low)
        masked = torch.where(tokens.advantages > 0, rose_too_far, fell_too_far)
        weight = ~masked * tokens.ratio.clamp(max=config.ratio_cap)
    return Losses(-weight * tokens.advantages * tokens.logprobs, masked)


def _divergence(config: Dppo, tokens: Tokens) -> Tensor:
    ids, sampler = tokens.ids[:, None], tokens.sampler_logprobs[:, None]
    if config.top_logprobs:  # A sampled token outside the top ones takes the last one's place.
        replaced = torch.zeros_like(tokens.top_ids, dtype=torch.bool)
        replaced[:, -1] = (tokens.top_ids != ids).all(-1)
        ids, sampler = ids.where(replaced, tokens.top_ids), sampler.where(replaced, tokens.top_logprobs)
    p, q = _with_rest(tokens.logprobs_of(ids)), _with_rest(sampler)
    if config.divergence.endswith("tv"):
        return (p - q).abs().sum(-1) / 2
    return (torch.xlogy(q, q) - torch.xlogy(q, p)).sum(-1)


@objective.register
def _score_centering(config: ScoreCentering, tokens: Tokens) -> Losses:
    def kept(ratio: Tensor) -> Tensor:
        return ((ratio >= config.ratio_min) & (ratio <= config.ratio_max)).to(ratio.dtype)

    top = tokens.logprobs_of(tokens.top_ids)
    with torch.no_grad():
        p = _with_rest(top)
        gate = kept(p / _with_rest(tokens.top_logprobs))
        drift = (p[:, :-1] * (gate[:, :-1] - gate[:, -1:])).to(top.dtype)
        weight = tokens.ratio * kept(tokens.ratio)
    return Losses(-tokens.advantages * (weight * tokens.logprobs - (drift * top).sum(-1)), weight == 0)


@objective.register
def _distill(config: Distill, tokens: Tokens) -> Losses:
    student, teacher, beta = tokens.distributions, tokens.teacher_distributions, config.beta
    assert teacher is not None
    if teacher.shape[1] < student.shape[1]:  # The student's head is padded further than the teacher's.
        student = student[:, : teacher.shape[1]].log_softmax(-1)
    if beta in (0, 1):
        return Losses((_kl(student, teacher) if beta else _kl(teacher, student))[tokens.rows])
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return Losses((beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture))[tokens.rows])


@objective.register
def _sft(config: Sft, tokens: Tokens) -> Losses:
    return Losses(-tokens.logprobs)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)


def _with_rest(logprobs: Tensor) -> Tensor:
    """[tokens, k] logprobs as [tokens, k + 1] probabilities, the last being that of all other tokens."""
    probabilities = logprobs.double().exp()
    return torch.cat([probabilities, (1 - probabilities.sum(-1, keepdim=True)).clamp(min=MIN_REST)], -1)


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()
