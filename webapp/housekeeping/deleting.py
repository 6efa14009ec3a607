"""Says what a deletion would take and what stands in its way, and marks the records. `purging` does the rest."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import Exists, Max, Model, OuterRef, Q, Sum
from django.utils import timezone

from webapp.accounts.models import Project
from webapp.automation.models import LaunchKey
from webapp.bench.models import Fork, Rescore
from webapp.environments.models import Dataset, Environment, Revision, Secret
from webapp.errors import Conflict
from webapp.housekeeping import purging
from webapp.housekeeping.graph import Dependant, Family, dependants
from webapp.housekeeping.kinds import KINDS, ids_of, kind_of, title_of
from webapp.jobs.models import ACTIVE, ENDED, Status
from webapp.launching.models import Sweep, SweepMember
from webapp.projects import audit
from webapp.projects.models import Role
from webapp.projects.ownership import project_id_of
from webapp.projects.scope import current_visit, role_in
from webapp.projects.services import DEFAULT_NAME
from webapp.runs.models import Checkpoint, Export, Part, Run, RunEnvironment, emit
from webapp.serving.models import Endpoint
from webapp.trajectories.models import Rollout
from webapp.workers.scheduler import schedule_soon

MOST_NAMED = 10
COUNTED = (Run, Environment, Dataset, Checkpoint, Export, Revision, Secret, Rescore, Endpoint)


@dataclass(frozen=True)
class Obstacle:
    text: str
    record: Any = None
    """Unless it is in a project that the user cannot see."""
    can_go_too: bool = False


class Refused(Conflict):
    def __init__(self, obstacles: Sequence[Obstacle]) -> None:
        more = [f"And {len(obstacles) - MOST_NAMED} more."] * (len(obstacles) > MOST_NAMED)
        super().__init__(
            " ".join(["Nothing was deleted.", *(each.text for each in obstacles[:MOST_NAMED]), *more])
        )


class Plan:
    """It changes nothing. Records that are deleted together never stand in each other's way."""

    def __init__(self, records: Sequence[Any], *, with_dependants: bool = False) -> None:
        for project in (each for each in records if isinstance(each, Project)):
            if current_visit() and role_in(project.pk) != Role.OWNER:
                raise PermissionDenied("Only one of its owners may delete a project.")
        self.records, self._family = list(records), Family(records)
        while with_dependants and (more := [each.record for each in self._outside() if each.can_go_too]):
            self.records += more
            self._family = Family(self.records)
        if own_tasks := self._tasks_from_providers():
            self.records += own_tasks
            self._family = Family(self.records)

    def _tasks_from_providers(self) -> list[Dataset]:
        """A run's copy of its provider's tasks goes with it, unless somebody has put it to use or labelled it."""
        played = self._family.rows(RunEnvironment)
        copies = Dataset.objects.filter(
            discovered=True, tags=[], notes="", revisions=None, eval_revisions=None
        )
        copies = copies.filter(Q(pk__in=played.values("dataset")) | Q(pk__in=played.values("eval_dataset")))
        others = RunEnvironment.objects.filter(run__deleted_at=None).exclude(pk__in=played)
        used = others.filter(Q(dataset=OuterRef("pk")) | Q(eval_dataset=OuterRef("pk")))
        return list(copies.exclude(Exists(used)).exclude(pk__in=self._family.rows(Dataset)))

    @cached_property
    def obstacles(self) -> list[Obstacle]:
        return [*self._at_work(), *self._outside()]

    def _outside(self) -> list[Obstacle]:
        return [_obstacle(each) for each in dependants(self._family)]

    def _at_work(self) -> Iterator[Obstacle]:
        if any(isinstance(each, Project) and each.name == DEFAULT_NAME for each in self.records):
            yield Obstacle("The default project stays. Delete what is in it instead.")
        for job in self._family.jobs(*ACTIVE):
            # A part ends with its run, and deleting an export that has not begun cancels it.
            if not (isinstance(job, Part) or (job.status == Status.QUEUED and job in self._exports)):
                advice = "Stop it first." if isinstance(job, Run | Endpoint) else "Wait until it has ended."
                yield Obstacle(f"{_subject(job)} is {job.status}. {advice}", job)
        for checkpoint in self._latest:
            if not (run := checkpoint.run).has_ended:
                text = f"{_subject(run)} is {run.status}, and would resume from step {checkpoint.step}."
                yield Obstacle(f"{text} Stop it first.", run)

    @cached_property
    def _exports(self) -> list[Export]:
        return [each for each in self.records if isinstance(each, Export)]

    @cached_property
    def _latest(self) -> list[Checkpoint]:
        """The checkpoints that go, and that runs which stay would resume from."""
        going = Checkpoint.objects.filter(pk__in=ids_of(self.records, Checkpoint))
        going = going.exclude(run__in=self._family.rows(Run))
        of_runs = Checkpoint.objects.filter(run__in=going.values("run"))
        last = dict(of_runs.values_list("run").annotate(Max("step")))
        return [each for each in going.select_related("run") if each.step == last[each.run_id]]

    @cached_property
    def counts(self) -> dict[str, int]:
        """All that goes, by the plural of its kind."""
        counts = {str(model._meta.verbose_name_plural): self._standing(model).count() for model in COUNTED}
        counts["rollouts"] = Rollout.objects.filter(run__in=self._standing(Run)).count()
        counts["rows"] = self._standing(Dataset).aggregate(rows=Sum("row_count"))["rows"]
        return {name: count for name, count in counts.items() if count}

    @cached_property
    def size_bytes(self) -> int:
        """Of the checkpoints and exports."""
        sizes = (self._standing(model).aggregate(size=Sum("size_bytes")) for model in (Checkpoint, Export))
        return sum(each["size"] or 0 for each in sizes)

    def _standing(self, model: Any) -> Any:
        return model.objects.filter(pk__in=self._family.rows(model))

    @cached_property
    def warnings(self) -> list[str]:
        pushed = self._standing(Export).exclude(hub_url="").values_list("hub_repository", flat=True)
        pinned = self._standing(Checkpoint).filter(pinned=True).count()
        return [
            *(
                f"{_subject(each.run)} can then no longer be resumed."
                for each in self._latest
                if each.run.has_ended
            ),
            *[f"Of the checkpoints, {pinned} {'is' if pinned == 1 else 'are'} pinned."] * bool(pinned),
            *(f"What was pushed to {name} stays on the hub." for name in sorted(set(pushed))),
        ]

    def mark(self) -> None:
        """The caller holds the rows."""
        now = timezone.now()
        goes = ", ".join(f"{name}: {count:,}" for name, count in self.counts.items())
        detail = f"In all, {goes}." if goes else ""
        if len(self.records) > 1:
            detail = f"One of {len(self.records)}. {detail}"
        for record in self.records:
            audit.note("delete", record, detail)
        for checkpoint in self._latest:
            why = f"Its last checkpoint, of step {checkpoint.step}, was deleted. Fork an earlier one, or clone the run."
            Run.objects.filter(pk=checkpoint.run_id, status__in=ENDED).update(why_not_resumable=why)
        removed: dict[int, list[int]] = {}
        for checkpoint in (each for each in self.records if isinstance(each, Checkpoint)):
            removed.setdefault(checkpoint.run_id, []).append(checkpoint.pk)
        for run_id, ids in removed.items():
            emit(run_id, ("checkpoints_removed", {"ids": ids}))
        self._standing(Export).filter(status=Status.QUEUED).update(status=Status.STOPPED, ended_at=now)
        self._standing(Checkpoint).update(deleted_at=now, superseded=True)
        for model in KINDS.values():
            self._standing(model).update(deleted_at=now)
        sweeps = list(self._family.rows(SweepMember).values_list("sweep", flat=True))
        staying = SweepMember.objects.exclude(pk__in=self._family.rows(SweepMember))
        for key in self._family.rows(LaunchKey):  # A sweep's key lasts as long as any of its runs.
            if heir := staying.filter(sweep__members__run=key.run_id).first():
                LaunchKey.objects.filter(pk=key.pk).update(run=heir.run_id)
        for link in (Fork, LaunchKey, SweepMember):  # Other pages would follow these to a run that is hidden.
            self._family.rows(link).delete()
        Sweep.objects.filter(pk__in=sweeps, members=None).delete()
        Dataset.objects.filter(held_out__in=self._family.rows(Dataset)).update(held_out=None)
        for project in (each for each in self.records if isinstance(each, Project)):
            project.memberships.all().delete()
            Project._base_manager.filter(pk=project.pk).update(
                name=uuid.uuid4().hex
            )  # Its name is free at once.

    def lock(self) -> None:
        """Whoever would depend on one of these holds it first, so none gains a dependant meanwhile."""
        runs = {*self._family.rows(Run).values_list("pk", flat=True)}
        runs |= {each.run_id for each in self.records if isinstance(each, Checkpoint)}
        datasets = self._family.rows(Dataset)
        # `mark` also changes the datasets whose held-out set goes.
        wider = {Run: Q(pk__in=runs), Dataset: Q(pk__in=datasets) | Q(held_out__in=datasets)}
        for model in KINDS.values():
            rows = model._base_manager.filter(wider.get(model, Q(pk__in=self._family.rows(model))))
            list(rows.order_by("pk").select_for_update(no_key=True).values_list("pk"))


def delete(records: Sequence[Any], *, with_dependants: bool = False) -> Plan:
    """All of them or none. They are hidden once this returns, and their rows and files follow."""
    first = Plan(records, with_dependants=with_dependants)
    if first.obstacles:
        raise Refused(first.obstacles)
    counts = first.counts  # Counting rollouts takes a while, so it is done before any lock is held.
    with transaction.atomic():
        first.lock()
        plan = Plan(first.records)
        if plan.obstacles:
            raise Refused(plan.obstacles)
        plan.counts, plan.size_bytes, plan.warnings = counts, first.size_bytes, first.warnings
        plan.mark()
        schedule_soon()
        transaction.on_commit(purging.start)
    return plan


def _obstacle(dependant: Dependant) -> Obstacle:
    record, reason = dependant
    role = role_in(project_id_of(record) or 0) if current_visit() else Role.OWNER
    if role is None:
        return Obstacle(f"Another project's {record._meta.verbose_name} {reason}. Ask an administrator.")
    can_go_too = kind_of(record) in KINDS and role in Role.MEMBER.and_above
    return Obstacle(f"{_subject(record)} {reason}.", record, can_go_too)


def _subject(record: Model) -> str:
    title = title_of(record)
    return title[0].upper() + title[1:]
