"""Frees most of a run's space and keeps its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from django.db import transaction
from django.db.models import Q

from trainer.store.manifest import OPTIMIZER_FILE
from webapp.errors import Conflict
from webapp.housekeeping.deleting import delete
from webapp.housekeeping.graph import needed_checkpoints
from webapp.housekeeping.storage import optimizer_bytes
from webapp.jobs.models import ACTIVE, ENDED, Status
from webapp.projects import audit
from webapp.runs.models import Checkpoint, Export, Run

CHOICES = ("optimizer_state", "old_checkpoints", "exports")
NO_OPTIMIZER = "Its optimizer state was deleted. Fork its last checkpoint, which starts a fresh optimizer."


@dataclass
class Freeing:
    """What each of the `CHOICES` would take from these runs. Those that have not ended keep everything."""

    runs: Sequence[Run]

    @cached_property
    def skipped(self) -> list[Run]:
        return [run for run in self.runs if not run.has_ended]

    @cached_property
    def _ended(self) -> list[Run]:
        return [run for run in self.runs if run.has_ended]

    @cached_property
    def _optimizers(self) -> dict[Checkpoint, int]:
        saved = Checkpoint._base_manager.filter(run__in=self._ended, deleted_at=None).select_related("run")
        return {each: size for each in saved if (size := optimizer_bytes(each.path))}

    @cached_property
    def unresumable(self) -> list[Run]:
        """Those that `optimizer_state` leaves unable to be resumed or trained further."""
        return list(dict.fromkeys(each.run for each in self._optimizers))

    @cached_property
    def old_checkpoints(self) -> list[Checkpoint]:
        """All but each run's last and best, and those that are pinned, labelled or in use."""
        saved = Checkpoint.objects.filter(run__in=self._ended)
        last = dict(saved.order_by("step").values_list("run", "step"))
        exported = Export.objects.filter(status__in=[*ACTIVE, Status.SUCCEEDED]).values("checkpoint")
        plain = saved.filter(pinned=False, name="", tags=[], notes="").exclude(
            pk__in=needed_checkpoints(saved)
        )
        plain = plain.exclude(Q(pk__in=exported) | Q(endpoints__status__in=ACTIVE)).select_related("run")
        older = [each for each in plain if each.step != last[each.run_id]]
        best = {run: run.best_steps() for run in {each.run for each in older}}
        return [each for each in older if each.step not in best[each.run]]

    @cached_property
    def exports(self) -> list[Export]:
        ended = Export.objects.filter(checkpoint__run__in=self._ended, status__in=ENDED)
        return list(ended.select_related("checkpoint__run"))

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {
            "optimizer_state": sum(self._optimizers.values()),
            "old_checkpoints": sum(each.size_bytes for each in self.old_checkpoints),
            "exports": sum(each.size_bytes or 0 for each in self.exports),
        }

    def size_of(self, choices: Sequence[str]) -> int:
        """An old checkpoint's optimizer state counts once."""
        is_twice = "optimizer_state" in choices and "old_checkpoints" in choices
        twice = sum(self._optimizers.get(each, 0) for each in self.old_checkpoints) if is_twice else 0
        return sum(self.sizes[each] for each in choices) - twice

    def free(self, choices: Sequence[str]) -> int:
        """Returns how many bytes that frees."""
        size = self.size_of(choices)
        if doomed := [each for name in CHOICES[1:] if name in choices for each in getattr(self, name)]:
            delete(doomed)
        if "optimizer_state" in choices:
            for run in self.unresumable:
                self._drop_optimizer_state(run)
        return size

    def _drop_optimizer_state(self, run: Run) -> None:
        """The run is told first, so that after a crash it is never resumed without its files."""
        with transaction.atomic():
            if not Run.objects.filter(pk=run.pk, status__in=ENDED).update(why_not_resumable=NO_OPTIMIZER):
                raise Conflict(f"Run {run.pk} has just been resumed or deleted, so it was left as it is.")
            audit.note("free", run, "Its optimizer state was deleted.")
        for checkpoint, size in self._optimizers.items():
            if checkpoint.run_id == run.pk:
                (checkpoint.path / OPTIMIZER_FILE).unlink(missing_ok=True)
                left = max(0, checkpoint.size_bytes - size)
                Checkpoint._base_manager.filter(pk=checkpoint.pk).update(size_bytes=left)
