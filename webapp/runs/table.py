"""The table of runs. All that shapes it is in the page's URL."""

import difflib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from django.db.models import QuerySet
from django.forms import ModelChoiceField
from django.http import HttpRequest, HttpResponse

from rollouts.errors import InvalidInput
from trainer.metrics.names import STEP_METRICS
from webapp.environments.models import Dataset, Environment
from webapp.fields import storable
from webapp.pages.responses import paged, render_page
from webapp.projects.context import listed
from webapp.projects.relabelling import by_labels
from webapp.runs import columns as column
from webapp.runs.listing import RunSearch, listed_runs
from webapp.runs.models import Run

MAX_COLUMNS, MAX_CONDITIONS, MAX_TYPED = 30, 10, 300
KEPT = ("column", "where", "sort", "tag", "archived", "project", "sweep")
"""What a new search leaves as it is."""


class Table:
    def __init__(self, request: HttpRequest, runs: QuerySet[Run], fixed_columns: Sequence[str]) -> None:
        self._request = request
        self.problems: list[str] = []
        self._columns, self._where = self._typed("column", MAX_COLUMNS), self._typed("where", MAX_CONDITIONS)
        self.columns = list(dict.fromkeys(map(column.full_key, (*fixed_columns, *self._columns))))
        typed = storable(request.GET.get("sort", ""))[:MAX_TYPED]
        self._sorted_by, self._descends = column.full_key(typed.removeprefix("-")), typed.startswith("-")
        self.sort = "-" * self._descends + self._sorted_by
        self._absent: list[str] = []
        self.page = paged(request, self._ordered(runs))
        shown = listed_runs().select_related("project").in_bulk(self.page.object_list)
        self.page.object_list = [shown[pk] for pk in self.page.object_list if pk in shown]
        self._values = column.read(Run.objects.filter(pk__in=shown), [*self.columns, *column.NESTED])
        for run in self.page:
            own = self._values.get(run.pk, {})
            run.cells = [column.shown(key, own.get(key)) for key in self.columns]
        self._note_absent(self.columns, self._values)
        self.names = self._names()
        self.problems += map(self._why_empty, dict.fromkeys(self._absent))

    def _typed(self, name: str, most: int) -> list[str]:
        texts = list(dict.fromkeys(storable(each.strip()) for each in self._request.GET.getlist(name)))
        texts = [each for each in texts if each]
        if len(texts) > most or any(len(each) > MAX_TYPED for each in texts):
            self.problems.append(f"The table takes {most} of '{name}', of up to {MAX_TYPED} characters each.")
        return [each for each in texts if len(each) <= MAX_TYPED][:most]

    def _ordered(self, runs: QuerySet[Run]) -> list[int]:
        """Newest first among equals, and those without the value last."""
        conditions = []
        for typed in self._where:
            try:
                conditions.append(column.Condition.parse(typed))
            except InvalidInput as error:
                self.problems += error.problems.values()
        keys = [key for key in (self._sorted_by, *(each.key for each in conditions)) if key]
        found = column.read(runs.order_by("-id"), keys)
        self._note_absent(keys, found)
        kept = {
            pk: own.get(self._sorted_by)
            for pk, own in found.items()
            if all(each.holds(own.get(each.key)) for each in conditions)
        }
        valued = [pk for pk, value in kept.items() if value is not None]
        valued.sort(key=lambda pk: column.sort_key(kept[pk]), reverse=self._descends)
        return valued + [pk for pk, value in kept.items() if value is None]

    def _note_absent(self, keys: Sequence[str], found: dict[int, dict[str, Any]]) -> None:
        self._absent += [key for key in keys if found and all(key not in own for own in found.values())]

    def _why_empty(self, key: str) -> str:
        nearest = [each for each in difflib.get_close_matches(key, self.names, n=1) if each != key]
        return f"None of these runs has '{key}'." + "".join(f" Did you mean '{each}'?" for each in nearest)

    def _flat(self, source: str) -> list[dict[str, Any]]:
        return [dict(column.flattened(own.get(source) or {}, source)) for own in self._values.values()]

    def _names(self) -> list[str]:
        """To offer as one types."""
        names = {key for source in column.NESTED for own in self._flat(source) for key in own}
        names |= {f"metrics.{name}" for name, metric in STEP_METRICS.items() if not metric.series}
        return [*column.FIELDS, *sorted(names)]

    @property
    def differing(self) -> str:
        """A link that adds a column for each setting in which the training runs of this page differ."""
        configs = [own for own in self._flat("config") if "config.groups_per_step" in own]
        keys = [
            key
            for key in dict.fromkeys(key for own in configs for key in own)
            if key not in (*self.columns, "config.model")
            and any(own.get(key) != configs[0].get(key) for own in configs)
        ]
        return self._link("column", [*self._columns, *keys][:MAX_COLUMNS]) if keys else ""

    def chips(self) -> Iterator[tuple[str, str]]:
        """Each added column and condition, with the link that removes it."""
        for name, label, texts in (("where", "", self._where), ("column", "Column: ", self._columns)):
            for text in texts:
                yield label + text, self._link(name, [each for each in texts if each != text])

    def kept(self) -> list[tuple[str, str]]:
        return [(name, each) for name in KEPT for each in self._request.GET.getlist(name) if each]

    def _link(self, name: str, values: list[str]) -> str:
        query = self._request.GET.copy()
        query.setlist(name, values)
        query.pop("page", None)
        return f"?{query.urlencode()}"


def table_of(request: HttpRequest, runs: QuerySet[Run], columns: Sequence[str] = ()) -> dict[str, Any]:
    """The context of `runs/parts/table_section.html`, for those of these runs that the user may see."""
    search = RunSearch(request.GET)
    environments = cast("ModelChoiceField[Environment]", search.fields["environment"])
    environments.queryset = listed(request, Environment.objects.order_by("name"))
    table = Table(request, search.narrow(by_labels(request, listed(request, runs))), columns)
    return {
        "table": table,
        "page": table.page,
        "search": search,
        "is_changing": not all(run.has_ended for run in table.page),
        "is_narrowed": search.has_changed()
        or any(request.GET.get(name) for name in ("where", "tag", "archived")),
    }


def run_list(request: HttpRequest) -> HttpResponse:
    context = table_of(request, Run.objects.all())
    if not context["page"]:
        context |= {
            "has_runs": listed(request, Run.objects.all()).exists(),
            "has_data": listed(request, Dataset.objects.filter(discovered=False)).exists(),
            "has_environment": listed(request, Environment.objects.all()).exists(),
        }
    return render_page(request, "runs/list.html", context)
