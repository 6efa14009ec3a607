"""The forward and backward passes of one step, pack by pack.

The body runs once for each pack. The head runs in chunks, each of which is backpropagated to the hidden
states at once, so the logits of a whole pack never exist. Then the body is backpropagated.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from rollouts.modeling.attention import Path
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.limits import LOGITS_PER_CHUNK
from trainer.algorithm.batch import Sample
from trainer.algorithm.loss_inputs import Chunk, LossInputs
from trainer.algorithm.losses import Tokens, reference_kl, token_losses
from trainer.algorithm.packing import Pack
from trainer.config import RunConfig
from trainer.learner.models import Models
from trainer.learner.offloading import offloaded_activations
from trainer.learner.trunks import OpenTrunks

IDLE = Pack([5, 9], [Path(np.arange(2), 0)])
"""Takes the place of a pack where a sharded rank has none: the others need its part of each layer."""


class StepGradients:
    """Accumulates one step's gradients into the parameters, and sums of what it sees into `sums`."""

    def __init__(self, models: Models, config: RunConfig, packs: Sequence[Pack]) -> None:
        """`packs` are the whole step's, whichever rank computes them."""
        self._models, self._config = models, config
        self._policy = models.policy
        self._dtype = torch.promote_types(
            models.policy.module.get_output_embeddings().weight.dtype, torch.float32
        )
        self._chunk_nodes = max(1, LOGITS_PER_CHUNK[self._policy.device.type] // self._policy.vocabulary)
        self._by_rollout = config.loss.needs_rollout_ratios
        self.sums: dict[str, float] = defaultdict(float)
        self.trunks: dict[str, OpenTrunks] = defaultdict(OpenTrunks)
        """By what they are computed for."""

        samples = [sample for pack in packs for sample in pack.samples]
        rollouts = 1 + max(sample.rollout for sample in samples)
        self.log_ratio_sums = torch.zeros(rollouts, dtype=self._dtype, device=self._policy.device)
        lengths = [0] * rollouts
        for sample in samples:
            lengths[sample.rollout] += len(sample.call.output_ids)
        self._lengths = torch.tensor(lengths, device=self._policy.device)
        spans = Counter(rollout for pack in packs for rollout in {sample.rollout for sample in pack.samples})
        self._is_split = torch.tensor(
            [spans[index] > 1 for index in range(rollouts)], device=self._policy.device
        )
        self.to_measure: list[Sample] = [
            each for each in samples if self._by_rollout and spans[each.rollout] > 1
        ]
        """Samples to `measure` first: their rollouts' ratios are needed whole, and no one pack holds them."""

    @torch.no_grad()
    def measure(self, pack: Pack) -> None:
        if pack is IDLE:
            self._policy.hidden(pack.tokens, pack.paths)
            return
        terms = LossInputs(pack, self._policy.device, self._dtype)
        self._add_log_ratios(terms, self._detached("measure", self._policy, pack)[terms.nodes], split=True)

    def accumulate(self, pack: Pack) -> None:
        if pack is IDLE:
            self._accumulate_nothing()
            return
        terms = LossInputs(pack, self._policy.device, self._dtype)
        reference = self._reference_logprobs(pack, terms)
        teacher = self._models.teacher
        teacher_hidden = self._detached("teacher", teacher, pack)[terms.nodes] if teacher else None
        with offloaded_activations() if self._config.offload_activations else nullcontext():
            hidden = self.trunks["policy"].hidden(self._policy, pack)[terms.nodes]
        if self._by_rollout:
            self._add_log_ratios(terms, hidden, split=False)
        gradients = []
        for chunk, reference_logprobs in zip(terms.chunks(self._chunk_nodes), reference, strict=False):
            part = hidden[chunk.nodes].detach().requires_grad_()
            tokens = self._tokens(chunk, self._policy.logits(part))
            tokens.reference_logprobs = reference_logprobs
            if teacher and teacher_hidden is not None:
                logits = teacher.logits(teacher_hidden[chunk.nodes])[:, : self._policy.vocabulary]
                tokens.teacher_distributions = self._distributions(logits)
            self._loss(tokens, chunk.weights).backward()
            gradients.append(part.grad if part.grad is not None else torch.zeros_like(part))
            del tokens  # Or two chunks' logits would be alive at once.
        if hidden.requires_grad:
            hidden.backward(torch.cat(gradients))
        self.trunks["policy"].release(pack)
        self.sums["logit_rows"] += len(terms.nodes)

    @torch.no_grad()
    def _detached(self, purpose: str, model: LanguageModel, pack: Pack) -> Tensor:
        hidden = self.trunks[purpose].hidden(model, pack)
        self.trunks[purpose].release(pack)
        return hidden

    def _accumulate_nothing(self) -> None:
        """Goes through the same bodies as `accumulate`, in the same order."""
        with torch.no_grad():
            if self._config.loss.kl_beta:
                with self._models.reference() as model:
                    model.hidden(IDLE.tokens, IDLE.paths)
            if self._models.teacher:
                self._models.teacher.hidden(IDLE.tokens, IDLE.paths)
        hidden = self._policy.hidden(IDLE.tokens, IDLE.paths)
        if hidden.requires_grad:
            hidden.backward(torch.zeros_like(hidden))

    def _distributions(self, logits: Tensor) -> Tensor:
        temperature = self._config.sampling.temperature if self._config.loss.samples_rollouts else 1
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def _tokens(self, chunk: Chunk, logits: Tensor) -> Tokens:
        return Tokens(
            distributions=self._distributions(logits),
            rows=chunk.rows,
            ids=chunk.ids,
            sampler_logprobs=chunk.sampler_logprobs,
            advantages=chunk.advantages,
            top_ids=chunk.top_ids,
            top_logprobs=chunk.top_logprobs,
            rollout_log_ratios=self.log_ratio_sums[chunk.rollouts] / self._lengths[chunk.rollouts],
        )

    def _loss(self, tokens: Tokens, weights: Tensor) -> Tensor:
        values, held_back = token_losses(self._config.loss, tokens)
        loss = (values * weights).sum()
        with torch.no_grad():
            entropy = -tokens.distributions.exp().mul_(tokens.distributions).sum(-1)
            gap = (tokens.logprobs - tokens.sampler_logprobs).abs()
            seen = {
                "loss": loss,
                "entropy": entropy[tokens.rows],
                "logprob_gap": gap if self._config.loss.samples_rollouts else None,
                "clipped_share": held_back,
                "kl": reference_kl(tokens) if self._config.loss.kl_beta else None,
            }
            for name, value in seen.items():
                if value is not None:
                    self.sums[name] += value.sum().item()
        return loss

    @torch.no_grad()
    def _add_log_ratios(self, terms: LossInputs, hidden: Tensor, *, split: bool) -> None:
        for chunk in terms.chunks(self._chunk_nodes):
            logprobs = self._tokens(chunk, self._policy.logits(hidden[chunk.nodes])).logprobs
            wanted = self._is_split[chunk.rollouts] == split
            self.log_ratio_sums.index_add_(0, chunk.rollouts, (logprobs - chunk.sampler_logprobs) * wanted)

    @torch.no_grad()
    def _reference_logprobs(self, pack: Pack, terms: LossInputs) -> list[Tensor | None]:
        """For each chunk. Finished before the policy's pass, since the reference may be the policy unadapted."""
        chunks = list(terms.chunks(self._chunk_nodes))
        if not self._config.loss.kl_beta:
            return [None] * len(chunks)
        with self._models.reference() as model:
            hidden = self._detached("reference", model, pack)[terms.nodes]
            return [self._tokens(chunk, model.logits(hidden[chunk.nodes])).logprobs for chunk in chunks]
