"""Writes a checkpoint as a folder that other programs load, once a fresh load of it has matched the checkpoint."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rollouts.modeling.architecture import auto_class, read_config
from rollouts.modeling.files import Report
from rollouts.modeling.loading import chat_format
from trainer.jobs.export.adapter import Rounding, write_adapter
from trainer.jobs.export.base_files import write_config, write_text_files
from trainer.jobs.export.lineage import Lineage, lineage_of
from trainer.jobs.export.merged import write_merged
from trainer.jobs.export.ollama import write_modelfile
from trainer.jobs.export.processor import name_processor, write_processor_kwargs
from trainer.jobs.export.verify import Reference, check_tokenizer
from trainer.learner.base_identity import check_base
from trainer.store.integrity import check_whole


@dataclass(frozen=True)
class Exported:
    lineage: Lineage
    auto_class: str
    """The name of the class of transformers that loads the base."""
    logprob_gap: float
    """The largest difference from the checkpoint's logprobs, the cast to its dtype included."""
    rounding: Rounding | None = None
    """Of an adapter that was trained on a base in bfloat16 or NF4."""
    takes_images: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Those of the run that the processor's files could not take."""


def export_checkpoint(
    checkpoint: Path,
    folder: Path,
    *,
    merged: bool = True,
    dtype: str = "float32",
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    tool_call_format: str = "auto",
    processor_kwargs: dict[str, Any] | None = None,
    report: Report = lambda _: None,
) -> Exported:
    """Makes `folder`, unless the export is wrong. The chat settings are the run's."""
    check_whole(checkpoint)
    check_base(checkpoint)  # Its files are copied, whichever weights were trained.
    lineage, rounding = lineage_of(checkpoint, as_adapter=not merged), None
    chat = chat_format(checkpoint, lineage.name, chat_template, chat_template_kwargs, tool_call_format)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, torch.no_grad():
        (partial := Path(scratch) / "model").mkdir()
        write_text_files(lineage.base, partial, chat)
        passed = write_processor_kwargs(lineage.base, partial, lineage.name, processor_kwargs or {})
        if merged:
            write_config(lineage.base, partial, dtype)
            write_modelfile(partial, chat)
        check_tokenizer(partial, checkpoint, lineage, chat)
        report("Measuring the checkpoint")
        reference = Reference(checkpoint, lineage.name, chat)
        report("Writing and comparing")
        if merged:
            gap = write_merged(checkpoint, lineage, partial, getattr(torch, dtype), reference)
        else:
            gap, rounding = write_adapter(lineage, partial, getattr(torch, dtype), reference)
        takes_images = chat.sees_images and any(partial.glob("*processor_config.json"))
        if takes_images and not merged:
            name_processor(lineage.base, partial)
        partial.rename(folder)
    return Exported(
        lineage, auto_class(read_config(lineage.base)).__name__, gap, rounding, takes_images, passed
    )
