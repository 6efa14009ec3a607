"""The model card of an export: how to load it, how close it is to its checkpoint, and where it came from."""

import re
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import yaml

from trainer.jobs.export import Exported
from webapp.runs.models import Export, RunEnvironment


def model_card(export: Export, exported: Exported) -> str:
    checkpoint, run = export.checkpoint, export.checkpoint.run
    base = exported.lineage
    is_adapter = export.format == Export.Format.ADAPTER
    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    header |= {
        "pipeline_tag": "image-text-to-text" if exported.takes_images else "text-generation",
        "tags": ["coppice", run.config["loss"]["name"]],
    }
    if base.revision:
        header["base_model"] = base.name
    evaluations = run.evaluations.filter(step__in=[0, checkpoint.step]).order_by("step")
    made = run.changes.filter(attempt__lte=checkpoint.attempt)
    changes = [{"after_step": each.step, "changed": each.lines} for each in made]
    provenance = {
        "run": {"id": run.pk, "name": run.name, "step": checkpoint.step},
        "base_model": {"name": base.name, "revision": base.revision},
        "environments": [_environment(each, checkpoint.attempt) for each in run.environments.all()],
        **({"changes": changes} if changes else {}),
        "held_out": [
            {
                key: getattr(evaluation, key)
                for key in ("step", "tasks", "reward_mean", "reward_low", "reward_high")
            }
            for evaluation in evaluations
        ],
        "saved_at": checkpoint.created_at.isoformat(timespec="seconds"),
        "versions": {name: version(name) for name in ("coppice-rl", "torch", "transformers", "peft")},
    }
    what = "A LoRA adapter" if is_adapter else "A model"
    return (
        f"---\n{_yaml(header)}---\n\n# {what} trained with Coppice\n\n"
        "The base model's licence applies.\n\n"
        f"## Loading\n\n{_block(_loading(export, exported), 'python')}\n\n"
        f"## Fidelity\n\n{' '.join(_fidelity(export, exported))}\n\n"
        f"## Provenance\n\n{_block(_yaml(provenance))}\n\n"
        f"## Settings\n\n{_block(_yaml(run.config_in(checkpoint.attempt)))}\n"
    )


def _loading(export: Export, exported: Exported) -> str:
    base, auto_class = exported.lineage, exported.auto_class
    imports, tokenizer = [auto_class, "AutoTokenizer"], "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
    if exported.takes_images:
        imports.append("AutoProcessor")
        tokenizer += "processor = AutoProcessor.from_pretrained(folder)\n"
    if exported.processor_kwargs:
        tokenizer += f"# As it was trained, call the processor with **{exported.processor_kwargs!r}\n"
    if export.format == Export.Format.MERGED:
        model = f'model = {auto_class}.from_pretrained(folder, dtype="{export.dtype}")\n'
        return f"from transformers import {', '.join(imports)}\n\n{model}{tokenizer}"
    arguments = [repr(base.name), *([f"revision={base.revision!r}"] if base.revision else [])]
    arguments.append('dtype="bfloat16"' if exported.rounding else 'dtype="float32"')
    if exported.rounding and base.base_weights == "nf4":
        imports.append("BitsAndBytesConfig")
        arguments.append(
            "quantization_config=BitsAndBytesConfig(\n"
            '        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16",\n'
            f"        llm_int8_skip_modules={exported.rounding.not_nf4!r},\n    )"
        )
    listed = "".join(f"    {each},\n" for each in arguments)
    return (
        f"from peft import PeftModel\nfrom transformers import {', '.join(imports)}\n\n"
        f"base = {auto_class}.from_pretrained(\n{listed})\nmodel = PeftModel.from_pretrained(base, folder)\n{tokenizer}"
    )


def _fidelity(export: Export, exported: Exported) -> Iterator[str]:
    yield (
        f"Its weights are in {export.dtype}. On a test prompt and in float32 arithmetic, no token's logprob differs "
        f"from the checkpoint's by more than {exported.logprob_gap:.2g}."
    )
    held = exported.lineage.base_weights
    if rounding := exported.rounding:
        yield (
            f"That is on a base in {held}, which it was trained on and which the code above loads. "
            f"On the base as it was published, the gap is {rounding.gap:.2g}."
        )
        if rounding.has_nf4_experts:
            yield "The experts were in NF4 too, which that code leaves whole. Only a merged export has their values."
    elif held != "float32":
        yield f"Its adapter was trained on a base in {held}, and was merged into those same values."
    if exported.lineage.lost:
        yield (
            "The base model's folder was gone, so the config and tokenizer files are the checkpoint's, "
            "which older programs may misread."
        )


def _environment(pinned: RunEnvironment, attempt: int) -> dict[str, Any]:
    revision = pinned.revision_in(attempt)
    spec, dataset = revision.spec, pinned.dataset
    return {
        "name": pinned.name,
        "revision": revision.number,
        "weight": pinned.weight,
        "provider": spec["provider"]["kind"],
        "dataset": dataset and {"name": dataset.name, "tasks": dataset.row_count},
        "rewards": [{key: reward[key] for key in ("kind", "name", "weight")} for reward in spec["rewards"]],
    }


def _yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def _block(text: str, language: str = "yaml") -> str:
    """Users' names stay text: the fence is longer than any run of backticks in them."""
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}{language}\n{text}{fence}"
