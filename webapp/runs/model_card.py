"""The model card of an export: where its weights came from."""

import re
from importlib.metadata import version
from typing import Any

import yaml

from trainer.store.manifest import read_manifest
from webapp.runs.models import Export, RunEnvironment


def model_card(export: Export) -> str:
    checkpoint, run = export.checkpoint, export.checkpoint.run
    manifest = read_manifest(checkpoint.path)
    is_adapter = export.format == Export.Format.ADAPTER
    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    header |= {"pipeline_tag": "text-generation", "tags": ["coppice", run.config["loss"]["name"]]}
    if manifest.model_revision:
        header["base_model"] = manifest.model
    evaluations = run.evaluations.filter(step__in=[0, checkpoint.step]).order_by("step")
    provenance = {
        "run": {"id": run.pk, "name": run.name, "step": checkpoint.step},
        "base_model": {"name": manifest.model, "revision": manifest.model_revision},
        "environments": [_environment(each) for each in run.environments.all()],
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
        f"It loads with `AutoModelForCausalLM.from_pretrained(folder)`{', given peft' if is_adapter else ''}. "
        "The base model's licence applies.\n\n"
        f"## Provenance\n\n{_block(provenance)}\n\n## Settings\n\n{_block(run.config)}\n"
    )


def _environment(pinned: RunEnvironment) -> dict[str, Any]:
    spec, dataset = pinned.revision.spec, pinned.dataset
    return {
        "name": pinned.name,
        "revision": pinned.revision.number,
        "weight": pinned.weight,
        "provider": spec["provider"]["kind"],
        "dataset": dataset and {"name": dataset.name, "tasks": dataset.row_count},
        "rewards": [{key: reward[key] for key in ("kind", "name", "weight")} for reward in spec["rewards"]],
    }


def _yaml(data: Any) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def _block(data: Any) -> str:
    """Users' names stay text: the fence is longer than any run of backticks in them."""
    text = _yaml(data)
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}yaml\n{text}{fence}"
