"""A causal language model, split into its body and its head so that logits are computed only where needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollouts.chat.images import blind
from rollouts.chat.template import TemplateRefusal
from rollouts.errors import CoppiceError
from rollouts.modeling.architecture import body_of, context_length, layers_of, long_rope_from
from rollouts.modeling.attention import Path, leaves
from rollouts.modeling.carry import Carry
from rollouts.modeling.flex import MIN_NODES, flex_works
from rollouts.modeling.fused import fuse_layers
from rollouts.modeling.linear import use_fast_linear
from rollouts.modeling.narrow import widen_on_use
from rollouts.modeling.tree import IMPLEMENTATION, AttentionShape, Cache, Tree, route_recurrences
from rollouts.modeling.vision import PromptImages, VisionEncoder

TREE_LAYERS = {"full_attention", "sliding_attention", "conv", "linear_attention"}
TRUNK, BRANCH = [5, 9, 14, 7, 11, 20], [13, 6, 17]
LEAST_TOLERANCE, TOLERATED_ROUNDINGS = 2e-3, 30


def off_by_rounding(table: Any, inputs: Any, vectors: Tensor) -> Tensor:
    """A forward hook that moves embeddings in their last bits."""
    noise = torch.arange(vectors.numel(), device=vectors.device).sin().view_as(vectors)
    return vectors * (1 + 2 * torch.finfo(torch.float32).eps * noise)


class LanguageModel:
    """The module stays in eval mode, in training too: dropout would part the learner from the sampler."""

    def __init__(self, module: Any, name: str, *, bfloat16: bool = False, checked: bool = True) -> None:
        """If it is not `checked` at once, as when it has yet to be sharded, call `check` before any pass."""
        self.module, self.body = module.eval(), body_of(module)
        self.name = name
        self.config = module.config.get_text_config()
        self.context_length, self.long_rope_from = (
            context_length(module.config),
            long_rope_from(module.config),
        )
        self.device: torch.device = module.device
        self.version = 0
        """How many steps these weights have had. It changes on the device thread, together with them."""
        self.bfloat16 = bfloat16
        self.vision: VisionEncoder | None = None
        self.why_no_trees: str | None = "it has not been checked"
        self.is_recurrent = self.takes_padding = False
        self._attention: set[AttentionShape] = set()
        use_fast_linear(module)
        widen_on_use(module)
        fuse_layers(module)
        route_recurrences(module)
        if checked:
            self.check()

    @property
    def vocabulary(self) -> int:
        return len(self.module.get_output_embeddings().weight)

    @property
    def trains_vision(self) -> bool:
        return bool(self.vision and self.vision.is_trained)

    @property
    def layers(self) -> list[Any]:
        return layers_of(self.module)

    def hidden(
        self,
        tokens: Sequence[int],
        paths: Sequence[Path],
        cache: Cache | None = None,
        shown: Sequence[PromptImages] = (),
        carry: Carry | None = None,
    ) -> Tensor:
        """[nodes, width] for the fresh nodes of `paths`. `shown` has each path's images."""
        is_whole = cache is None and not (carry and carry.has_trunk)
        flex = is_whole and len(tokens) > MIN_NODES and self._takes_flex()
        if any(each.spans for each in shown):
            table, version = self.module.get_input_embeddings(), self.version if cache else None
            with self.autocast():
                inputs = self.encoder().inputs(table, tokens, paths, shown, version)
                tree = Tree(paths, self.device, cache, flex=flex, carry=carry, ahead=inputs.ahead)
                positions = tree.positions[None] if inputs.positions is None else inputs.positions
                output = self.body(**inputs.for_body, position_ids=positions, tree=tree, use_cache=False)
            hidden: Tensor = output.last_hidden_state[0]
            return hidden
        if self.why_no_trees:
            return self._as_rows(tokens, paths)
        return self._as_tree(tokens, Tree(paths, self.device, cache, flex=flex, carry=carry))

    def encoder(self) -> VisionEncoder:
        """Raises `TemplateRefusal` if the model cannot be shown images."""
        if self.vision is None:
            raise blind(self.name)
        if self.why_no_trees:
            raise TemplateRefusal(
                f"Images need a prefix tree, and model '{self.name}' takes none: {self.why_no_trees}."
            )
        return self.vision

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            logits: Tensor = self.module.get_output_embeddings()(hidden)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if scale := getattr(self.config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    @torch.no_grad()
    def exact_logprobs(self, tokens: Sequence[int], shown: Sequence[PromptImages] = ()) -> list[float]:
        """Of each token after the first, in float32 whatever the precision. Call it on the device thread."""
        with self._in_float32():
            logits = self.logits(self.hidden(tokens[:-1], [Path(np.arange(len(tokens) - 1), 0)], shown=shown))
        return logits.log_softmax(-1)[range(len(logits)), [max(each, 0) for each in tokens[1:]]].tolist()

    def autocast(self) -> AbstractContextManager[Any]:
        # A pass uses each weight once, so the cache would only keep a copy of every layer alive.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)

    @torch.no_grad()
    def check(self) -> None:
        """Compares a small tree with the model's own forward pass, so that no architecture is taken on trust."""
        if getattr(self.config, "attn_logit_softcapping", None):
            self.module.set_attn_implementation("eager")  # The default ignores the cap.
        with self._in_float32():
            try:
                expected = self._own_logprobs()
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or self.module.dtype == torch.float32:
                    raise
                raise CoppiceError(f"Model '{self.name}' needs base_weights: float32.\n\n{error}") from error
            # Some models magnify rounding a thousandfold. An input that is off in its last bits shows how far.
            with self.module.get_input_embeddings().register_forward_hook(off_by_rounding):
                rounding = (self._own_logprobs() - expected).abs().max().item()
            tolerance = max(LEAST_TOLERANCE, TOLERATED_ROUNDINGS * rounding)

            def agrees(hidden: Tensor) -> bool:
                return torch.allclose(
                    self.logits(hidden).log_softmax(-1), expected[: len(hidden)], atol=tolerance
                )

            paths = [Path(np.arange(6), 0), Path(np.array([0, 1, 2, 6, 7, 8]), 3)]
            if not agrees(self._as_rows(TRUNK + BRANCH, paths)):
                raise CoppiceError(
                    f"Model '{self.name}' is not supported: its output head is of an unknown kind."
                )
            own_attention = self.config._attn_implementation
            try:
                self.body.set_attn_implementation(IMPLEMENTATION)
                self._try_tree(Tree(paths, self.device), agrees)
                self.why_no_trees = None
            except Exception as error:
                self.why_no_trees = str(error)
                self.body.set_attn_implementation(own_attention)
                # Chunks and their scaling of scores count from the row's start, which a short trial would miss.
                if not getattr(self.config, "attention_chunk_size", None):
                    with suppress(Exception):
                        self.takes_padding = len(padded := self._left_padded()) == len(TRUNK) and agrees(
                            padded
                        )

    def _try_tree(self, tree: Tree, agrees: Callable[[Tensor], bool]) -> None:
        kinds = getattr(self.config, "layer_types", None) or []
        if others := set(kinds) - TREE_LAYERS:
            raise NotImplementedError(f"it has layers of the kind {', '.join(sorted(others))}")
        hidden = self._as_tree(TRUNK + BRANCH, tree)
        if tree.delta_rules != kinds.count("linear_attention") or tree.delta_rules > len(tree.convolutions):
            raise NotImplementedError("its recurrent layers are of another kind than the gated delta rule")
        if max(tree.visits.values(), default=0) > 1:  # The cache and the trunks keep one entry for a layer.
            raise NotImplementedError("it goes through a layer more than once in a pass")
        if not agrees(hidden):
            raise NotImplementedError("a branch gives other results than its own row")
        self._attention, self.is_recurrent = set(tree.attended), bool(tree.convolutions or tree.delta_rules)

    def _as_tree(self, tokens: Sequence[int], tree: Tree) -> Tensor:
        return self._forward([tokens], position_ids=tree.positions[None], tree=tree)[0]

    def _as_rows(self, tokens: Sequence[int], paths: Sequence[Path]) -> Tensor:
        """A batch with a row for each leaf. Padding at the end is seen by no token of a causal model."""
        rows = leaves(paths)
        slots = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row)), "edge") for row in rows])
        first_places = np.unique(slots, return_index=True)[1]
        return self._forward(np.asarray(tokens)[slots]).flatten(0, 1)[first_places]

    def _left_padded(self) -> Tensor:
        """As `RowDecoder` would compute the trunk: a padded prompt, and then one more token."""
        mask = torch.tensor([[0, 0] + [1] * len(TRUNK)], device=self.device)
        ids, positions = torch.tensor([[3, 3, *TRUNK]], device=self.device), (mask.cumsum(1) - 1).clamp(0)
        first = self.body(
            input_ids=ids[:, :-1], attention_mask=mask[:, :-1], position_ids=positions[:, :-1], use_cache=True
        )
        last = self.body(
            input_ids=ids[:, -1:], attention_mask=mask, position_ids=positions[:, -1:], cache=first.cache
        )
        return torch.cat([first.last_hidden_state[0, 2:], last.last_hidden_state[0]])

    def _forward(self, rows: Any, **inputs: Any) -> Tensor:
        with self.autocast():
            ids = torch.as_tensor(rows, device=self.device)
            hidden: Tensor = self.body(input_ids=ids, use_cache=False, **inputs).last_hidden_state
        return hidden

    def _own_logprobs(self) -> Tensor:
        rows = torch.tensor([TRUNK, TRUNK[:3] + BRANCH], device=self.device)
        with self.autocast():
            logits = self.module(input_ids=rows, use_cache=False).logits.float()
        return torch.cat([logits[0], logits[1, 3:]]).log_softmax(-1)

    @contextmanager
    def _in_float32(self) -> Iterator[None]:
        bfloat16, self.bfloat16 = self.bfloat16, False
        try:
            yield
        finally:
            self.bfloat16 = bfloat16

    def _takes_flex(self) -> bool:
        return (
            self.device.type == "cuda"
            and self.bfloat16
            and all(
                each.is_plain and each.width >= 16 and flex_works(*each[:3], self.device)
                for each in self._attention
            )
        )
