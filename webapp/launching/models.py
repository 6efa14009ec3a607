import shutil
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

from django.conf import settings
from django.db import models, transaction

from trainer.config import RunConfig
from trainer.preflight.report import TITLES, Check, failure, judged
from webapp.accounts.models import ProjectRecord
from webapp.environments.models import Revision
from webapp.fields import ExactJSONField
from webapp.jobs.models import LOGS_KEPT, Job, ShortJob, Status
from webapp.jobs.needs import Need, needs_of
from webapp.runs.models import Run

WORST_FIRST = ("failed", "warning", "passed")


class Preflight(ProjectRecord, Job):
    """A short trial of a run that has not been launched. Its name and priority are that run's."""

    config = ExactJSONField(help_text="The run's settings, with every default filled in.")
    priority = models.SmallIntegerField(
        default=0, help_text="The run's. A preflight waits behind no queued run."
    )
    checks = ExactJSONField(default=list, help_text="What it has found so far.")
    not_checked = ExactJSONField(default=list, help_text="What a trial of these settings cannot show.")
    notices = ExactJSONField(default=list, help_text="What a run's page would show.")
    sweep = ExactJSONField(
        default=dict, blank=True, help_text="The `config` and `grid` of the sweep whose first run it tries."
    )
    run = models.ForeignKey(
        Run, models.SET_NULL, null=True, blank=True, related_name="+", help_text="The run launched from it."
    )

    deadline_seconds: ClassVar[float] = 3600
    logs_kept = LOGS_KEPT

    @property
    def folder(self) -> Path:
        return Path(settings.COPPICE_HOME) / "preflights" / str(self.pk)

    @property
    def weights_folder(self) -> Path:
        return self.folder / "weights" / f"attempt-{self.attempt}"

    @property
    def verdict(self) -> str | None:
        """The worst of its checks', once it has ended by itself."""
        if self.status != Status.SUCCEEDED:
            return "failed" if self.status == Status.FAILED else None
        return next((each for each in WORST_FIRST if self.count(each)), None)

    def count(self, verdict: str) -> int:
        return sum(check["verdict"] == verdict for check in self.checks)

    def need(self) -> Need:
        return needs_of(RunConfig.model_validate(self.config))[0]

    def secrets(self) -> list[dict[str, str]]:
        return [each.revision.environment.secret_values() for each in self.environments.all()]

    def tidy_up(self) -> None:
        published = self.weights_folder
        transaction.on_commit(lambda: shutil.rmtree(published, ignore_errors=True))
        if not self.has_ended:
            return
        checks = {check["name"]: check for check in self.checks}
        for name in TITLES:
            if name not in checks or checks[name]["verdict"] in ("waiting", "running"):
                checks[name] = asdict(Check(name, "skipped", "The preflight ended before this."))
        self.change(checks=list(checks.values()))

    def note_out_of_memory(self) -> None:
        advice = "Set `gradient_checkpointing` or `lora`, lower `token_budget`, or choose a smaller model."
        memory = asdict(judged("memory", "It may not fit.", [failure(self.error, advice)]))
        self.change(checks=[memory if check["name"] == "memory" else check for check in self.checks])


class PreflightEnvironment(models.Model):
    """One of a preflight's environments, as it was when it was tried."""

    preflight = models.ForeignKey(Preflight, models.CASCADE, related_name="environments")
    revision = models.ForeignKey(Revision, models.CASCADE, related_name="+")
    weight = models.FloatField()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return str(self.revision)

    @property
    def is_outdated(self) -> bool:
        return self.revision.environment.current_id != self.revision_id


class ModelInspection(ProjectRecord, ShortJob):
    """Reads a model's shape from its config files, so that the web process can plan memory without torch."""

    model = models.CharField(max_length=500)
    shape = ExactJSONField(default=dict, help_text="Its sizes, once it has succeeded.")

    kept_in = "model-inspections"
    record_kept = timedelta(days=1)


class Sweep(ProjectRecord):
    """Runs that were launched together, one for each combination of its grid's values."""

    config = ExactJSONField(help_text="The settings that its runs share, as they were given.")
    grid = ExactJSONField(help_text="Lists of values, by settings' dotted names.")

    @property
    def runs(self) -> models.QuerySet[Run]:
        return Run.objects.filter(sweep_member__sweep=self)


class SweepMember(models.Model):
    sweep = models.ForeignKey(Sweep, models.CASCADE, related_name="members")
    run = models.OneToOneField(Run, models.CASCADE, related_name="sweep_member")
    variant = models.PositiveSmallIntegerField(help_text="Shared by the runs that differ only in their seed.")
    settings = ExactJSONField(help_text="Its value of each setting of the grid.")

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"Run {self.run_id} of sweep {self.sweep_id}"
