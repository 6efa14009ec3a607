"""The models of a run: the policy, and where its loss needs them a reference and a teacher."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from rollouts.engines.checksum import checksum_of
from rollouts.errors import CoppiceError
from rollouts.modeling.files import Report, hub_revision, model_folder
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.linear import use_fast_linear
from rollouts.modeling.loading import load_module, load_tokenizer
from trainer.config import RunConfig
from trainer.config.run import LoraConfig, ModelSettings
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

    @contextmanager
    def reference(self) -> Iterator[LanguageModel]:
        """The model that the run began with. Use it on the device thread, so that sampling never sees it."""
        if self.frozen_copy:
            yield self.frozen_copy
        else:
            with self.adapter.disable_adapter():
                yield self.policy

    @property
    def all(self) -> list[LanguageModel]:
        return [model for model in (self.policy, self.frozen_copy, self.teacher) if model]

    @property
    def without_trees(self) -> LanguageModel | None:
        return next((model for model in (self.policy, self.teacher) if model and model.why_no_trees), None)


def load_frozen(folder: Path, name: str, config: ModelSettings, device: torch.device) -> LanguageModel:
    module = load_module(folder, name, device).requires_grad_(False)
    return LanguageModel(module, name, bfloat16=config.precision == "bfloat16")


def load_models(
    config: RunConfig, device: torch.device, resume_from: Path | None = None, report: Report | None = None
) -> Models:
    if config.offload_activations and device.type != "cuda":
        raise CoppiceError("offload_activations needs a CUDA device, and this run has none.")
    if config.learner.strategy == "fsdp":
        device = torch.device("cpu")  # The models may fit on their devices only once they are sharded.
    manifest = read_manifest(resume_from) if resume_from else None
    base = model_folder(config.model, manifest.model_revision if manifest else None, report)
    weights = resume_from if resume_from and not config.lora else base
    policy = load_frozen(weights, config.model, config, device)
    policy.version = manifest.step if manifest else 0
    models = Models(policy, load_tokenizer(base, config.model), hub_revision(base))
    if config.lora:
        torch.manual_seed(config.seed)
        models.adapter = _adapted(models, config.lora, resume_from)
    else:
        policy.module.requires_grad_(True)
        if config.loss.kl_beta:
            models.frozen_copy = load_frozen(base, config.model, config, device)
    if name := config.loss.teacher_model:
        folder = model_folder(name, report=report)
        if load_tokenizer(folder, name).get_vocab() != models.tokenizer.get_vocab():
            raise CoppiceError(f"loss.teacher: '{name}' has another tokenizer than '{config.model}'.")
        models.teacher = load_frozen(folder, name, config, device)
    if config.gradient_checkpointing:
        _recompute_layers(policy)
    return models


def _adapted(models: Models, config: LoraConfig, resume_from: Path | None) -> Any:
    import peft  # It takes a second to import.

    module = models.policy.module
    if resume_from:
        adapter = peft.PeftModel.from_pretrained(module, resume_from, is_trainable=True)
    else:
        names = [name for name, _ in module.named_modules()]
        for target in config.target_modules or ():
            if not any(name == target or name.endswith(f".{target}") for name in names):
                raise CoppiceError(
                    f"lora.target_modules: model '{models.policy.name}' has no layer '{target}'."
                )
        head, table = module.get_output_embeddings(), module.get_input_embeddings()
        tied = [
            name
            for name, each in module.named_modules()
            if each in (head, table) and head.weight is table.weight
        ]
        if shared := [
            each for each in config.target_modules or () if any(name.endswith(each) for name in tied)
        ]:
            raise CoppiceError(
                f"lora.target_modules: '{shared[0]}' shares its weights between input and output, so an adapter "
                "on it could not be merged."
            )
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=config.rank,
            lora_alpha=config.alpha or 2 * config.rank,
            target_modules=config.target_modules or "all-linear",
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
    use_fast_linear(adapter.eval())
    return adapter


def _recompute_layers(model: LanguageModel) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    if not (layers := model.layers):
        raise CoppiceError(f"gradient_checkpointing: model '{model.name}' does not support it.")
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
