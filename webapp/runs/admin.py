from django.contrib import admin

from webapp.pages.display import number
from webapp.projects.admin_base import EvidenceAdmin
from webapp.runs import models


@admin.register(models.Run)
class RunAdmin(EvidenceAdmin):
    editable = ("name",)
    page = "pages:run"
    list_display = ["name", "kind", "status", "step", "total_steps", "created_by", "created_at"]
    list_filter = ["status", "kind", "project", "environments__revision__environment"]
    search_fields = ["name", "environments__name", "error"]


class RunRecordAdmin(EvidenceAdmin):
    list_filter = ["run"]
    search_fields = ["run__name"]


@admin.register(models.RunEnvironment)
class RunEnvironmentAdmin(RunRecordAdmin):
    list_display = ["name", "run", "position", "revision", "weight", "dataset", "eval_dataset"]
    list_select_related = ["run", "revision__environment", "dataset", "eval_dataset"]


@admin.register(models.Part)
class PartAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "run_attempt", "status", "worker", "created_at"]


@admin.register(models.Step)
class StepAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "attempt", "reward", "created_at"]

    def reward(self, step: models.Step) -> str:
        return number(step.metrics.get("reward_mean"))


@admin.register(models.Checkpoint)
class CheckpointAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "relative_path", "size_bytes", "created_at"]


@admin.register(models.Event)
class EventAdmin(RunRecordAdmin):
    list_display = ["__str__", "run", "type", "created_at"]
    list_filter = ["type", "run"]


@admin.register(models.Export)
class ExportAdmin(EvidenceAdmin):
    list_display = ["__str__", "checkpoint__run", "checkpoint", "status", "size_bytes", "created_at"]
    list_select_related = ["checkpoint__run"]
    list_filter = ["status", "format"]
    search_fields = ["checkpoint__run__name", "error"]


admin.site.register(
    models.Change, RunRecordAdmin, list_display=["__str__", "run", "created_by", "created_at"]
)
admin.site.register(models.Handover, RunRecordAdmin, list_display=["run", "attempt", "evaluation_due"])
admin.site.register(
    models.Evaluation, RunRecordAdmin, list_display=["__str__", "run", "tasks", "reward_mean", "created_at"]
)
