from django.contrib import admin
from django.urls import reverse

from webapp.pages.display import number
from webapp.projects.admin_base import EvidenceAdmin
from webapp.runs.models import (
    Checkpoint,
    Evaluation,
    Event,
    Export,
    Handover,
    Part,
    Run,
    RunEnvironment,
    Step,
)


@admin.register(Run)
class RunAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "kind", "status", "step", "total_steps", "created_by", "created_at"]
    list_select_related = ["created_by"]
    list_filter = ["status", "kind", "project", "environments__revision__environment"]
    search_fields = ["name", "environments__name", "error"]

    def view_on_site(self, run: Run) -> str:
        return reverse("pages:run", args=[run.pk])


class RunRecordAdmin(EvidenceAdmin):
    list_select_related = ["run"]
    list_filter = ["run"]
    search_fields = ["run__name"]


@admin.register(RunEnvironment)
class RunEnvironmentAdmin(RunRecordAdmin):
    list_display = ["name", "run", "position", "revision", "weight", "dataset", "eval_dataset"]
    list_select_related = ["run", "revision__environment", "dataset", "eval_dataset"]


@admin.register(Part)
class PartAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "run_attempt", "status", "worker", "created_at"]


@admin.register(Handover)
class HandoverAdmin(RunRecordAdmin):
    list_display = ["run", "attempt", "evaluation_due"]


@admin.register(Step)
class StepAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "attempt", "reward", "created_at"]

    def reward(self, step: Step) -> str:
        return number(step.metrics.get("reward_mean"))


@admin.register(Evaluation)
class EvaluationAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "tasks", "reward_mean", "created_at"]


@admin.register(Checkpoint)
class CheckpointAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "relative_path", "size_bytes", "created_at"]


@admin.register(Event)
class EventAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "type", "created_at"]
    list_filter = ["type", "run"]


@admin.register(Export)
class ExportAdmin(EvidenceAdmin):
    list_display = ["__str__", "checkpoint__run", "checkpoint", "status", "size_bytes", "created_at"]
    list_select_related = ["checkpoint__run"]
    list_filter = ["status", "format"]
    search_fields = ["checkpoint__run__name", "error"]
