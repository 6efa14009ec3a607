"""What an export's subprocess does."""

from trainer.jobs.export import export_checkpoint
from webapp.execution.cores import share_the_machine
from webapp.execution.secrets import Secrets
from webapp.jobs.lease import Lease
from webapp.runs.model_card import model_card
from webapp.runs.models import Export


def perform(lease: Lease[Export], secrets: Secrets) -> bool:
    export = Export.objects.get(pk=lease.job_id)
    share_the_machine(export)
    gap = export_checkpoint(
        export.checkpoint.path,
        export.archive,
        merged=export.format == Export.Format.MERGED,
        card=model_card(export),
        report=lambda phase: lease.update(phase=phase),
    )
    lease.update(logprob_gap=gap, size_bytes=export.archive.stat().st_size)
    return True
