from collections.abc import Iterable
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html
from django.utils.text import Truncator

from rollouts.errors import InvalidInput
from webapp.pages.display import number, signed
from webapp.projects.admin_base import EvidenceAdmin
from webapp.trajectories.models import Call, Group, Rollout, RunVocabulary, Transcript, Vocabulary
from webapp.trajectories.search.filters import STOP_REASONS
from webapp.trajectories.search.query import Search
from webapp.trajectories.templatetags.conversations import render_conversation

MATCHES_AT_ONCE = 200
STOPS = [reason for reason, _ in STOP_REASONS]
REWARDS: dict[str, dict[str, Any]] = {
    "Unscored": {"reward__isnull": True},
    "0 or less": {"reward__lte": 0},
    "Between 0 and 1": {"reward__gt": 0, "reward__lt": 1},
    "1 or more": {"reward__gte": 1},
}


def _choices(field: str, values: Iterable[str]) -> type[admin.SimpleListFilter]:
    """Django's own filter would read the whole table for its values. A dict gives each its own lookups."""

    class Choices(admin.SimpleListFilter):
        title, parameter_name = field.replace("_", " "), field

        def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
            return [(value, value) for value in values]

        def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
            if isinstance(values, dict):
                return queryset.filter(**values.get(self.value(), {}))
            return queryset.filter(**{field: self.value()}) if self.value() else queryset

    return Choices


class LargeTableAdmin(EvidenceAdmin):
    sortable_by = ()  # Any order but that of ids would sort millions of rows.


class TextChangeList(ChangeList):
    """Leads on to the matches before those that a search has listed."""

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        after = getattr(request, "search_continues_after", None)
        self.older = after and self.get_query_string({self._before: after}, [PAGE_VAR])
        self.params.pop(self._before, None)  # The search box would send it along with a new search.

    def get_query_string(self, new_params: Any = None, remove: Any = None) -> str:
        """Only another page stays among the older ones. Another filter begins at the newest again."""
        is_paging = PAGE_VAR in (new_params or ())
        return super().get_query_string(new_params, remove if is_paging else [*(remove or ()), self._before])

    @property
    def _before(self) -> str:
        return f"{self.model_admin.rollout_id}__lt"  # type: ignore[attr-defined]


class TextAdmin(LargeTableAdmin):
    """Searches as the pages do."""

    rollout_id = "rollout_id"
    search_fields = ["pk"]  # Only so that there is a box.
    search_help_text = "Text that the model wrote, or an error. Put a regular expression between slashes."

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return TextChangeList

    def rollouts_of(self, rows: QuerySet[Any]) -> QuerySet[Rollout]:
        return Rollout.objects.filter(pk__in=rows.values(self.rollout_id))

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not search_term:
            return queryset, False
        is_pattern = len(search_term) > 2 and search_term[0] == search_term[-1] == "/"
        asked = {"pattern": search_term[1:-1]} if is_pattern else {"text": search_term}
        run = request.GET.get("run__id__exact") or request.GET.get("rollout__run__id__exact")
        try:
            search = Search({**asked, "run": run}, among=self.rollouts_of(queryset))
            found = search.find(MATCHES_AT_ONCE, newest_first=True)
        except InvalidInput as error:
            messages.error(request, " ".join(error.problems.values()))
            return queryset.none(), False
        request.search_continues_after = found.next  # type: ignore[attr-defined]
        return queryset.filter(**{f"{self.rollout_id}__in": found.ids}), False


class ConversationAdmin(TextAdmin):
    @admin.display(description="messages")
    def shown_messages(self, record: Rollout | Call) -> str:
        return render_conversation(record.messages)


@admin.register(Group)
class GroupAdmin(LargeTableAdmin):
    page = "pages:group"
    list_display = ["__str__", "run", "environment__name", "status", "step", "task", "version", "created_at"]
    list_filter = ["status", "run"]
    search_fields = ["run__name"]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*super().get_readonly_fields(request, obj), "its_rollouts"]

    def its_rollouts(self, group: Group) -> str:
        path = reverse("admin:trajectories_rollout_changelist")
        return format_html('<a href="{}?group__id__exact={}">List them</a>', path, group.pk)


@admin.register(Rollout)
class RolloutAdmin(ConversationAdmin):
    rollout_id = "id"
    page = "pages:rollout"
    list_display = ["__str__", "run", "step", "scored", "reply", "advantaged", "stop_reason"]
    list_select_related = ()
    list_filter = [_choices("stop_reason", STOPS), _choices("reward", REWARDS), "group__status", "run"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Rollout]:
        return (
            super().get_queryset(request).defer("messages", "scores", "info").prefetch_related("run", "group")
        )

    def rollouts_of(self, rows: QuerySet[Any]) -> QuerySet[Rollout]:
        return rows.prefetch_related(None)

    def step(self, rollout: Rollout) -> int | str | None:
        return f"{rollout.group.version} (evaluation)" if rollout.group.evaluation_id else rollout.group.step

    def reply(self, rollout: Rollout) -> str:
        return Truncator(rollout.completion[:200]).chars(100)

    @admin.display(description="Reward")
    def scored(self, rollout: Rollout) -> str:
        return number(rollout.reward)

    @admin.display(description="Advantage")
    def advantaged(self, rollout: Rollout) -> str:
        return signed(rollout.advantage)


@admin.register(Call)
class CallAdmin(ConversationAdmin):
    list_display = ["__str__", "rollout__run", "parent", "tokens", "finish_reason", "trained"]
    list_select_related = ["rollout__run"]
    list_filter = ["trained", _choices("finish_reason", ["stop", "length"]), "rollout__run"]

    def view_on_site(self, call: Call) -> str:
        return reverse("pages:rollout-tokens", args=[call.rollout_id])

    def tokens(self, call: Call) -> int:
        return len(call.output_ids)


@admin.register(Transcript)
class TranscriptAdmin(TextAdmin):
    list_display = ["__str__", "beginning"]
    ordering = ["-pk"]

    def beginning(self, transcript: Transcript) -> str:
        return Truncator(transcript.text[:200]).chars(120)


admin.site.register(Vocabulary, EvidenceAdmin, hidden=("pieces", "ends"))
admin.site.register(RunVocabulary, EvidenceAdmin, list_display=["__str__", "run"])
