"""A causal language model, split into its body and its head so that logits are computed only where needed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rollouts.errors import CoppiceError
from rollouts.modeling.attention import IMPLEMENTATION, KeyValueStore, Path, TreeAttention
from rollouts.modeling.flex import MIN_NODES, FlexTree, flex_works
from rollouts.modeling.fused import fuse_layers
from rollouts.modeling.linear import use_fast_linear

DEFAULT_CONTEXT_LENGTH = 32_768


class LanguageModel:
    """The module stays in eval mode, in training too: dropout would part the learner from the sampler."""

    def __init__(self, module: Any, name: str, *, bfloat16: bool = False) -> None:
        self.module = module.eval()
        self.name = name
        self.config = module.config.get_text_config()
        self.device: torch.device = module.device
        self.version = 0
        """How many steps these weights have had. It changes on the device thread, together with them."""
        self.bfloat16 = False
        self.why_no_trees: str | None = "it has not been checked"
        use_fast_linear(module)
        self._check()
        self.bfloat16 = bfloat16

    @property
    def context_length(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH

    @property
    def vocabulary(self) -> int:
        return len(self.module.get_output_embeddings().weight)

    @property
    def layers(self) -> list[Any]:
        """The repeated blocks of the body. Empty where transformers does not mark them."""
        return [each for each in self.module.modules() if isinstance(each, GradientCheckpointingLayer)]

    def hidden(
        self, tokens: Sequence[int], paths: Sequence[Path], cache: KeyValueStore | None = None
    ) -> Tensor:
        """[nodes, width] for the fresh nodes of `paths`. A model that takes no trees needs a single chain."""
        inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens], device=self.device), "use_cache": False}
        if self.why_no_trees is None:
            flex = cache is None and len(tokens) > MIN_NODES and self._takes_flex()
            tree = FlexTree(paths, self.device) if flex else TreeAttention(paths, self.device, cache)
            inputs |= {"position_ids": tree.positions[None], "tree": tree}
        with self.autocast():
            hidden: Tensor = self.module.base_model(**inputs).last_hidden_state[0]
        return hidden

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
    def exact_logprobs(self, tokens: Sequence[int]) -> list[float]:
        """Of each token after the first, in float32 whatever the precision. Call it on the device thread."""
        bfloat16, self.bfloat16 = self.bfloat16, False
        try:
            logits = self.logits(self.hidden(tokens[:-1], [Path(np.arange(len(tokens) - 1), 0)]))
        finally:
            self.bfloat16 = bfloat16
        return logits.log_softmax(-1)[range(len(logits)), list(tokens[1:])].tolist()

    def autocast(self) -> AbstractContextManager[Any]:
        # A pass uses each weight once, so the cache would only keep a copy of every layer alive.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False)

    def _takes_flex(self) -> bool:
        if self.device.type != "cuda" or not self.bfloat16:
            return False
        heads = self.config.num_attention_heads
        key_heads = getattr(self.config, "num_key_value_heads", None) or heads
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        return width >= 16 and flex_works(heads, key_heads, width, self.device)

    @torch.no_grad()
    def _check(self) -> None:
        """Compares a small tree with the model's own forward pass, so that no architecture is taken on trust."""
        if getattr(self.config, "attn_logit_softcapping", None):
            self.module.set_attn_implementation("eager")  # The default ignores the cap.
        trunk, branch = [5, 9, 14, 7, 11, 20], [13, 6, 17]
        rows = torch.tensor([trunk, trunk[:3] + branch], device=self.device)
        logits = self.module(input_ids=rows, use_cache=False).logits
        expected = torch.cat([logits[0], logits[1, 3:]]).log_softmax(-1)
        fuse_layers(self.module)
        paths = [Path(np.arange(6), 0), Path(np.array([0, 1, 2, 6, 7, 8]), 3)]

        def agrees(tokens: list[int], paths: list[Path]) -> bool:
            found = self.logits(self.hidden(tokens, paths)).log_softmax(-1)
            return torch.allclose(found, expected[: len(tokens)], atol=2e-3)

        if not agrees(trunk, paths[:1]):
            raise CoppiceError(
                f"Model '{self.name}' is not supported: its output head is of an unknown kind."
            )
        self.why_no_trees = _obstacle_to_trees(self.config)
        if self.why_no_trees is None:
            own_attention = self.module.config._attn_implementation
            try:
                self.module.set_attn_implementation(IMPLEMENTATION)
                if not agrees(trunk + branch, paths):
                    raise NotImplementedError("a branch gives other results than its own row")
            except Exception as error:
                self.why_no_trees = str(error)
                self.module.set_attn_implementation(own_attention)


def _obstacle_to_trees(config: Any) -> str | None:
    """What a short trial pass would miss."""
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {', '.join(sorted(others))}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its position embedding depends on the row's length"
    return None
