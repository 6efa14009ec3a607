"""LoRA adapters: which layers get one, and how a saved one is put on a model, wholly or not at all."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollouts.errors import CoppiceError
from rollouts.modeling.architecture import body_of, is_tied, layers_of
from rollouts.modeling.files import hub_revision, model_folder
from rollouts.modeling.linear import FastLinear, use_fast_linear
from rollouts.modeling.narrow import BaseWeights, widened

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
REFERENCE = "reference"
UNSUPPORTED = ("alora_invocation_tokens", "layer_replication")
"""Settings of peft with which an adapter acts on only some tokens, or adds layers."""
_BODY = re.compile(
    r"^(model\.language_model|language_model\.model|language_model|model)\.(?=layers\.|embed_tokens)"
)


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).exists() and not (folder / "config.json").exists()


def base_of(folder: Path) -> tuple[str, str | None]:
    """The name and the revision that an adapter gives its base."""
    adapter = json.loads((folder / CONFIG_FILE).read_text())
    return adapter["base_model_name_or_path"], adapter.get("revision")


def adapter_base(folder: Path, *, weights: bool = True) -> Path:
    base, revision = base_of(folder)
    if hub_revision(folder) and Path(base).expanduser().is_dir():  # Anybody can publish one.
        raise CoppiceError(
            f"An adapter from the hub may not name a folder on the worker as its base: {base}."
        )
    return model_folder(base, revision, weights=weights)


def original_base(folder: Path, *, weights: bool = True) -> Path:
    """The whole model under an adapter, which may be an adapter's adapter. Any other folder is its own."""
    while is_adapter(folder):
        folder = adapter_base(folder, weights=weights)
    return folder


def adapter_rank(folder: Path) -> int:
    adapter = json.loads((folder / CONFIG_FILE).read_text())
    return int(max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()]))


def is_plain_lora(folder: Path) -> bool:
    """Whether it only adds a product of two matrices to each layer, and so need not read the layer's own."""
    config = json.loads((folder / CONFIG_FILE).read_text())
    extras = (
        "use_dora",
        "modules_to_save",
        "lora_bias",
        "target_parameters",
        "fan_in_fan_out",
        "trainable_token_indices",
    )
    is_zeroed = config.get("init_lora_weights", True) in (True, False, "gaussian")
    return is_zeroed and config.get("bias", "none") == "none" and not any(map(config.get, extras))


def trained_on(folder: Path) -> BaseWeights:
    """How the base was held while this adapter was trained, if a checkpoint's manifest says so."""
    manifest = folder / "coppice.json"
    found: BaseWeights = (
        json.loads(manifest.read_text()).get("base_weights", "float32") if manifest.exists() else "float32"
    )
    return found


def lora_targets(
    module: Any, model_name: str, wanted: list[str] | None = None, *, vision: bool = False
) -> list[str]:
    """Layers by their full names: by default the linear ones, which stacked experts are not.

    `vision` adds every linear layer of the vision encoder. Otherwise it has none.
    """
    if vision:
        text = {*body_of(module).modules(), *module.get_output_embeddings().modules()}
        tower = [
            name for name, each in module.named_modules() if each not in text and isinstance(each, nn.Linear)
        ]
        return lora_targets(module, model_name, wanted) + tower
    head, table = module.get_output_embeddings(), module.get_input_embeddings()
    roots = [body_of(module), head] if wanted else layers_of(module) or [body_of(module)]
    inside = {each for root in roots for each in root.modules()}
    layers = {name: each for name, each in module.named_modules() if each in inside}
    if not wanted:  # A gate with one output has nothing to gain from a low rank.
        linear = (nn.Linear, FastLinear, Conv1D)
        return [
            name
            for name, each in layers.items()
            if type(each) in linear and getattr(each, "out_features", 2) > 1
        ]
    targets = []
    for target in wanted:
        if not (found := [name for name in layers if f".{name}".endswith(f".{target}")]):
            raise CoppiceError(f"lora.target_modules: model '{model_name}' has no layer '{target}'.")
        if is_tied(module) and any(layers[name] in (head, table) for name in found):
            raise CoppiceError(
                f"lora.target_modules: '{target}' shares its weights between input and output, so an adapter "
                "on it could not be merged."
            )
        targets += found
    return targets


def own_name(module: Any, name: str) -> str:
    """A family's text class and its multimodal class have the same layers under different prefixes."""
    body = body_of(module)
    prefix = next(each for each, found in module.named_modules() if found is body)
    return _BODY.sub(f"{prefix}.", name)


def with_own_names(module: Any, config: Any) -> Any:
    """peft's config, whose ranks and scales for single layers would otherwise match none of this class."""
    for patterns in (config.rank_pattern, config.alpha_pattern):
        for key in list(patterns or ()):
            start, name = ("^", key[1:]) if key.startswith("^") else ("", key)
            patterns[start + own_name(module, name)] = patterns.pop(key)
    return config


def read_adapter(module: Any, folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS_FILE).exists():
        raise CoppiceError(f"The adapter in {folder} has no {WEIGHTS_FILE}.")
    saved = load_file(folder / WEIGHTS_FILE)
    return {
        PEFT_PREFIX + own_name(module, key.removeprefix(PEFT_PREFIX)): each for key, each in saved.items()
    }


def attach_adapter(module: Any, folder: Path, *, trainable: bool = False) -> Any:
    """peft's wrapper. Left to itself, peft only warns of weights that fit no layer, and gives the bare model."""
    import peft  # It takes a second to import.

    config, tensors = peft.PeftConfig.from_pretrained(folder), read_adapter(module, folder)
    if not isinstance(config, peft.LoraConfig):
        raise CoppiceError(
            f"The adapter in {folder} is of the kind {config.peft_type.value}. Only LoRA is supported."
        )
    for name in filter(vars(config).get, UNSUPPORTED):
        raise CoppiceError(f"The adapter in {folder} has {name}, which is not supported.")
    config.inference_mode, config.init_lora_weights = not trainable, config.init_lora_weights or True
    adapted = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors if ".lora_" in key}
    if not config.target_parameters and adapted <= dict(module.named_modules()).keys():
        config.target_modules = adapted
    try:
        adapter = peft.PeftModel(module, with_own_names(module, config))
        report = peft.set_peft_model_state_dict(adapter, tensors)
    except (ValueError, RuntimeError, KeyError) as error:
        raise CoppiceError(f"The adapter in {folder} does not fit its base model.\n\n{error}") from None
    if unfit := [*report.unexpected_keys, *(key for key in report.missing_keys if ".lora_" in key)]:
        raise CoppiceError(f"The adapter in {folder} does not fit its base model, beginning with {unfit[0]}.")
    use_fast_linear(adapter)
    return adapter.eval()


def attach_reference(adapter: Any, folder: Path) -> None:
    """Adds an earlier state of the same adapter, which is frozen and acts only within `as_reference`."""
    import peft

    tensors = read_adapter(adapter.get_base_model(), folder)
    adapter.add_adapter(REFERENCE, copy.deepcopy(adapter.peft_config["default"]))
    peft.set_peft_model_state_dict(adapter, tensors, adapter_name=REFERENCE)
    adapter.set_requires_grad(REFERENCE, False)


@contextmanager
def as_reference(adapter: Any) -> Iterator[None]:
    """The model as it was before `adapter` was trained."""
    from peft.tuners.lora import LoraLayer

    if REFERENCE not in adapter.peft_config:
        with adapter.disable_adapter():
            yield
        return
    # peft's `set_adapter` would also change which weights train, under FSDP's feet.
    layers = [each for each in adapter.modules() if isinstance(each, LoraLayer)]
    try:
        for each in layers:
            each._active_adapter = [REFERENCE]
        yield
    finally:
        for each in layers:
            each._active_adapter = ["default"]


@torch.no_grad()
def freeze_adapter(adapter: Any) -> Any:
    """The model with the adapter as a part of it. It is merged, unless the weights are narrow and it is plain LoRA."""
    from peft.tuners.lora import LoraLayer

    layers = [each for each in adapter.modules() if isinstance(each, LoraLayer)]
    head, table = adapter.get_output_embeddings(), adapter.get_input_embeddings()
    if (head in layers or table in layers) and is_tied(adapter):  # Or one's update would change both.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    is_plain = all(isinstance(each.base_layer, FastLinear) and not each.lora_variant for each in layers)
    if not is_plain or all(each.dtype == torch.float32 for each in adapter.parameters()):
        module = widen_module(adapter).merge_and_unload()
    else:
        for each in layers:
            down, up = (
                each.lora_A["default"].weight.data,
                each.lora_B["default"].weight.data * each.scaling["default"],
            )
            if earlier := each.base_layer.frozen_update:
                down, up = torch.cat([earlier[0], down]), torch.cat([earlier[1], up], 1)
            each.base_layer.frozen_update = down, up
        module = adapter.unload()
    vars(module).pop("peft_config", None)
    if not is_tied(module):
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
    return module


@torch.no_grad()
def widen_module(module: Any) -> Any:
    """The same model in plain float32 weights."""
    if any("own_rows" in vars(each) for each in module.modules()):
        raise CoppiceError("Under fsdp, an adapter that is not plain LoRA needs base_weights: float32.")
    for weight in module.parameters():
        if weight.dtype in (torch.uint8, torch.bfloat16):
            weight.data = widened(weight.data, torch.float32)
    for layer in module.modules():
        if update := vars(layer).pop("frozen_update", None):
            layer.weight.data += update[1] @ update[0]
    return module
