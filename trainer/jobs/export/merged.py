"""A whole model, in its base's class and under the names that the base's own files give its tensors."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from rollouts.modeling.adapters import original_base
from rollouts.modeling.architecture import body_of, is_tied, quantisation_of, read_config
from trainer.jobs.export.base_files import declare_untied
from trainer.jobs.export.lineage import Lineage
from trainer.jobs.export.verify import Reference, load_alone

SHARD_BYTES = 4 * 10**9
Tensors = dict[str, Tensor]


def write_merged(
    checkpoint: Path, lineage: Lineage, folder: Path, dtype: torch.dtype, reference: Reference
) -> float:
    """`folder` has its config. Returns the gap of a fresh load."""
    module = _in_base_class(checkpoint, lineage)
    if not is_tied(module):
        declare_untied(lineage.base, folder)
    state = remove_tied_weights_from_state_dict(module.state_dict(), module)
    exact = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    cast = {
        name
        for name, each in state.items()
        if each.is_floating_point() and not any(part in name for part in exact)
    }
    expected = reference.check_and_round(module, map(state.__getitem__, cast), dtype)
    _save(_under_base_names(module, state, cast, dtype, lineage.base), folder)
    del module, state
    return reference.gap(reference.check(load_alone(folder, lineage.name), expected))


def _in_base_class(checkpoint: Path, lineage: Lineage) -> Any:
    """A checkpoint of a multimodal family's text class gets the base's towers back."""
    if read_config(original_base(checkpoint)).model_type == read_config(lineage.base).model_type:
        return load_alone(checkpoint, lineage.name)
    whole = load_alone(lineage.base, lineage.name)
    body = body_of(whole).to("meta")
    whole.get_output_embeddings().to("meta")
    text = load_alone(checkpoint, lineage.name)
    whole.set_submodule(next(name for name, each in whole.named_modules() if each is body), body_of(text))
    whole.set_output_embeddings(text.get_output_embeddings())
    return whole


def _under_base_names(
    module: Any, state: Tensors, cast: set[str], dtype: torch.dtype, base: Path
) -> Iterator[Tensors]:
    """A layer at a time, since `save_pretrained` would copy all experts at once to split them."""
    written: set[str] = set()
    for _, names in itertools.groupby(state, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        layer = {name: state[name].to(dtype) if name in cast else state[name] for name in names}
        written.update(layer := revert_weight_conversion(module, layer))
        yield layer
    if quantisation_of(read_config(base)):
        return
    # transformers leaves out some tensors that the config still promises to other readers, such as a draft head.
    unused = {
        pattern
        for each in module.modules()
        for pattern in getattr(each, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    for file in sorted(base.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in sorted(set(tensors.keys()) - written):
                is_unused = any(re.search(pattern, name) for pattern in unused)
                if is_unused and not any(each.endswith(name) for each in written):
                    tensor = tensors.get_tensor(name)
                    yield {name: tensor.to(dtype) if tensor.is_floating_point() else tensor}


def _save(layers: Iterator[Tensors], folder: Path) -> None:
    shards: list[list[str]] = []
    total = 0
    for number, shard in enumerate(_shards(layers)):
        save_file(shard, folder / f"{number}.partial", {"format": "pt"})
        shards.append(list(shard))
        total += sum(each.nbytes for each in shard.values())
    if len(shards) == 1:
        (folder / "0.partial").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(layers: Iterator[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    for layer in layers:
        if shard and sum(each.nbytes for each in (shard | layer).values()) > SHARD_BYTES:
            yield shard
            shard.clear()
        shard |= {name: each.contiguous() for name, each in layer.items()}
    yield shard
