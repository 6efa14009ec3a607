"""What an export's subprocess does."""

import tempfile
import zipfile
from pathlib import Path

from trainer.jobs.export import export_checkpoint
from trainer.jobs.export.hub import open_repository, push_folder
from webapp.execution.cores import share_the_machine
from webapp.execution.secrets import Secrets
from webapp.jobs.lease import Lease
from webapp.runs.chat_settings import chat_settings_of
from webapp.runs.model_card import model_card
from webapp.runs.models import Export


def perform(lease: Lease[Export], secrets: Secrets) -> bool:
    export = Export.objects.get(pk=lease.job_id)
    checkpoint, repository, hub_url = export.checkpoint, export.hub_repository, ""
    share_the_machine(export)
    if repository:  # First, so that a token that may not write fails at once.
        open_repository(repository, private=export.hub_visibility == Export.Visibility.PRIVATE)
    with tempfile.TemporaryDirectory(dir=export.folder) as scratch:
        folder = Path(scratch) / "model"
        exported = export_checkpoint(
            checkpoint.path,
            folder,
            merged=export.format == Export.Format.MERGED,
            dtype=export.dtype,
            report=lambda phase: lease.update(phase=phase),
            **chat_settings_of(checkpoint),
        )
        (folder / "README.md").write_text(model_card(export, exported), encoding="utf-8", errors="replace")
        if repository:
            lease.update(phase=f"Pushing to {repository}")
            hub_url = push_folder(folder, repository, f"Step {checkpoint.step} of run {checkpoint.run_id}")
        lease.update(phase="Packing", hub_url=hub_url)
        _pack(folder, export.archive)
    lease.update(
        logprob_gap=exported.logprob_gap,
        base_gap=exported.rounding and exported.rounding.gap,
        size_bytes=export.archive.stat().st_size,
    )
    return True


def _pack(folder: Path, archive: Path) -> None:
    partial = folder.with_name(archive.name)
    with zipfile.ZipFile(partial, "w") as packed:  # Not compressed: weights barely shrink.
        for file in sorted(folder.iterdir()):
            packed.write(file, file.name)
            file.unlink()  # So the disk never holds the model twice.
    partial.rename(archive)
