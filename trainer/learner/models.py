"""The models of a run: the policy, and where its loss needs them a reference and a teacher."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollouts.chat.images import blind
from rollouts.engines.checksum import checksum_of
from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import (
    as_reference,
    attach_adapter,
    attach_reference,
    base_of,
    is_adapter,
    lora_targets,
)
from rollouts.modeling.device import prefers_bfloat16
from rollouts.modeling.files import Report, hub_revision
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.linear import use_fast_linear
from rollouts.modeling.loading import load_module, load_processor, load_tokenizer, trainable_folder
from rollouts.modeling.narrow import BaseWeights, bitsandbytes
from rollouts.modeling.placement import Shard
from rollouts.modeling.vision import VisionEncoder
from trainer.config import RunConfig
from trainer.config.run import ModelSettings
from trainer.config.sections import LoraConfig
from trainer.learner.forking import start_of
from trainer.store.manifest import read_manifest


@dataclass
class Models:
    policy: LanguageModel
    tokenizer: Any
    revision: str | None = None
    """The hub commit of the model that the run began with."""
    adapter: Any = None
    """peft's wrapper around the policy's module, under LoRA."""
    frozen_copy: LanguageModel | None = None
    teacher: LanguageModel | None = None
    base_weights: BaseWeights = "float32"
    parent_adapter: Path | None = None
    """The adapter that the run began with, if it trains that one further."""

    @contextmanager
    def reference(self) -> Iterator[LanguageModel]:
        """The model that the run began with. Use it on the device thread, so that sampling never sees it."""
        if self.frozen_copy:
            yield self.frozen_copy
        else:
            with as_reference(self.adapter):
                yield self.policy

    @property
    def all(self) -> list[LanguageModel]:
        return [model for model in (self.policy, self.frozen_copy, self.teacher) if model]

    @property
    def long_rope_from(self) -> int | None:
        return next((model.long_rope_from for model in self.all if model.long_rope_from), None)

    @property
    def without_trees(self) -> LanguageModel | None:
        return next((model for model in (self.policy, self.teacher) if model and model.why_no_trees), None)


def base_weights_of(config: ModelSettings, device: torch.device) -> BaseWeights:
    return (
        config.base_weights
        if config.base_weights != "auto"
        else "bfloat16"
        if prefers_bfloat16(device)
        else "float32"
    )


def held_as_trained(checkpoint: Path) -> BaseWeights:
    """Rounding all of a checkpoint's trained weights could erase what it has learnt."""
    return read_manifest(checkpoint).base_weights if is_adapter(checkpoint) else "float32"


def load_frozen(
    folder: Path,
    name: str,
    config: ModelSettings,
    device: torch.device,
    base_weights: BaseWeights | None = None,
    shard: Shard | None = None,
) -> LanguageModel:
    """With a `shard` it stays on the CPU, and is of no use until FSDP has it."""
    module = load_module(
        folder, name, "cpu" if shard else device, base_weights or base_weights_of(config, device), shard
    )
    bfloat16 = prefers_bfloat16(device) if config.precision == "auto" else config.precision == "bfloat16"
    model = LanguageModel(module.requires_grad_(False), name, bfloat16=bfloat16, checked=not shard)
    if processor := load_processor(folder, name, config.processor_kwargs):
        is_trained = isinstance(config, RunConfig) and config.train_vision_encoder
        model.vision = VisionEncoder(module, processor, name, is_trained=is_trained)
    return model


def load_models(
    config: RunConfig,
    device: torch.device,
    resume_from: Path | None = None,
    report: Report | None = None,
    rank: int = 0,
) -> Models:
    if config.offload_activations and device.type != "cuda":
        raise CoppiceError("offload_activations needs a CUDA device, and this run has none.")
    if config.optimizer.name == "adamw_8bit":
        bitsandbytes("optimizer.name: adamw_8bit")  # Before minutes of loading.
    shard = Shard(rank, config.learner.ranks) if config.learner.strategy == "fsdp" else None
    load = functools.partial(load_frozen, config=config, device=device, shard=shard)
    manifest = read_manifest(resume_from) if resume_from else None
    named = trainable_folder(config.model, manifest.model_revision if manifest else None, report)
    config, base, parent, _ = start_of(config, named)
    held = (
        manifest.base_weights
        if manifest and config.base_weights == "auto"
        else base_weights_of(config, device)
    )
    weights = resume_from if resume_from and not config.lora else base
    policy = load(weights, config.model, base_weights=held if config.lora else "float32")
    if config.train_vision_encoder and not policy.vision:
        raise CoppiceError(f"train_vision_encoder: {blind(config.model)}")
    policy.version = manifest.step if manifest else 0
    tokenizer = load_tokenizer(named, config.model)
    models = Models(policy, tokenizer, hub_revision(named), base_weights=held, parent_adapter=parent)
    if config.lora:
        torch.manual_seed(config.seed)
        models.adapter = _adapted(models, config.lora, resume_from or parent)
        if parent and config.loss.kl_beta:
            attach_reference(models.adapter, parent)
        use_fast_linear(models.adapter.eval())
    else:
        # A frozen vision encoder gets no gradient, so it has no optimizer state. It is published with the rest.
        policy.module.requires_grad_(True)
        if config.loss.kl_beta:
            models.frozen_copy = load(base, config.model, base_weights=held)
            if not config.train_vision_encoder:
                models.frozen_copy.vision = policy.vision
    if name := config.loss.teacher_model:
        folder = trainable_folder(name, report=report)
        if load_tokenizer(folder, name).get_vocab() != models.tokenizer.get_vocab():
            raise CoppiceError(f"loss.teacher: '{name}' has another tokenizer than '{config.model}'.")
        models.teacher = load(folder, name, base_weights=held)
    for other in models.all[1:]:
        if other.vision:
            other.vision.is_trained = False
    if config.gradient_checkpointing:
        _recompute_layers(policy)
    return models


def _adapted(models: Models, config: LoraConfig, saved: Path | None) -> Any:
    import peft  # It takes a second to import.

    module = models.policy.module
    if saved:
        adapter = attach_adapter(module, saved, trainable=True)
    else:
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=config.alpha or 2 * config.rank,
            target_modules=lora_targets(
                module, models.policy.name, config.target_modules, vision=models.policy.trains_vision
            ),
        )
        try:
            adapter = peft.get_peft_model(module, settings)
        except ValueError as error:
            raise CoppiceError(
                f"lora: model '{models.policy.name}' cannot be adapted so.\n\n{error}"
            ) from None
    # A saved adapter must name its base as the user did, not by where this machine cached it.
    settings, name = adapter.peft_config["default"], models.policy.name
    settings.base_model_name_or_path = name if models.revision else str(Path(name).expanduser().resolve())
    settings.revision = models.revision
    if models.parent_adapter:
        settings.base_model_name_or_path, settings.revision = base_of(models.parent_adapter)
    return adapter


def _recompute_layers(model: LanguageModel) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    if not (layers := model.layers):
        raise CoppiceError(f"gradient_checkpointing: model '{model.name}' does not support it.")
    if model.trains_vision:
        layers = [each for each in model.module.modules() if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = functools.partial(_recomputed, layer.forward)


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def fingerprint(models: Models) -> str:
    """Tells one version of the weights from another, without reading all of them."""
    parameters = (each.detach() for model in models.all for each in model.module.parameters())
    return str(sum(checksum_of(each.flatten()[:1024]) for each in parameters))
