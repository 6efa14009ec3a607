from django.contrib import admin

from webapp.insights.models import BehaviourCounts, Finding, Tally
from webapp.runs.admin import RunRecordAdmin


@admin.register(Finding)
class FindingAdmin(RunRecordAdmin):
    list_display = ["title", "run", "kind", "step", "last_step", "active"]
    list_filter = ["active", "kind", "run"]
    search_fields = ["run__name", "title"]


@admin.register(Tally)
class TallyAdmin(RunRecordAdmin):
    list_display = ["run", "trained", "stale", "flat", "replaced", "unscored", "left_out"]


@admin.register(BehaviourCounts)
class BehaviourCountsAdmin(RunRecordAdmin):
    list_display = ["run", "first_step", "last_step", "rollouts"]
