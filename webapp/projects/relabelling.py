"""Names, tags, notes and archiving, for every kind of record and for pages and the API alike."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import django_filters
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest

from rollouts.errors import InvalidInput
from webapp.errors import checked_name
from webapp.fields import storable
from webapp.projects import audit
from webapp.projects.scope import Rows
from webapp.records import LABEL_FIELDS, MAX_NOTES_LENGTH, MAX_TAG_LENGTH, MAX_TAGS, Labelled

L = TypeVar("L", bound=Labelled)


@transaction.atomic
def relabel(record: L, *, add_tags: Sequence[str] = (), remove_tags: Sequence[str] = (), **labels: Any) -> L:
    """Sets any of `name`, `tags`, `notes` and `archived`."""
    record.hold()
    record.refresh_from_db(fields=["name", *LABEL_FIELDS])
    if add_tags or remove_tags:
        tags, removed = [*labels.get("tags", record.tags), *add_tags], {tag.strip() for tag in remove_tags}
        labels["tags"] = [tag for tag in tags if tag.strip() not in removed]
    before = {field: getattr(record, field) for field in labels}
    after = {field: _checked(record, field, given) for field, given in labels.items()}
    if detail := audit.changes(before, after, hidden=["notes"]):
        vars(record).update(after)
        record.save(update_fields=list(after))  # A whole save would undo what a worker wrote meanwhile.
        audit.note("change", record, detail)
    return record


def _checked(record: Any, field: str, value: Any) -> Any:
    if field == "name":
        return "" if record._meta.get_field("name").blank and not value.strip() else checked_name(value)
    if field == "tags":
        return checked_tags(value)
    if field == "notes":
        if len(value := value.replace("\r\n", "\n")) > MAX_NOTES_LENGTH:
            raise InvalidInput({"notes": f"Notes have at most {MAX_NOTES_LENGTH:,} characters."})
        return storable(value)
    return value


def checked_tags(given: Iterable[str]) -> list[str]:
    tags = list(dict.fromkeys(storable(tag.strip()) for tag in given))
    if len(tags) > MAX_TAGS:
        raise InvalidInput({"tags": f"A record has at most {MAX_TAGS} tags."})
    if not all(0 < len(tag) <= MAX_TAG_LENGTH and "," not in tag and tag.isprintable() for tag in tags):
        raise InvalidInput({"tags": f"A tag is one line of 1 to {MAX_TAG_LENGTH} characters, with no comma."})
    return tags


def typed_tags(*texts: str) -> list[str]:
    return [storable(tag.strip()) for text in texts for tag in text.split(",") if tag.strip()]


def by_labels(request: HttpRequest, rows: Rows) -> Rows:
    """For a page's list: those with every `?tag=`. Archived ones need `?archived=only` or `all`."""
    if (archived := request.GET.get("archived")) != "all":
        rows = rows.filter(archived=archived == "only")
    return _tagged(rows, request.GET.getlist("tag"))


def _tagged(rows: Rows, texts: Sequence[str]) -> Rows:
    tags = typed_tags(*texts)
    # The cast to the column's type would cut a longer one down to a tag that exists.
    if any(len(tag) > MAX_TAG_LENGTH for tag in tags):
        return rows.none()
    return rows.filter(tags__contains=tags) if tags else rows


class LabelFilters(django_filters.FilterSet):
    tag = django_filters.CharFilter(
        method="tagged", help_text="Tags that it must all have, with commas between."
    )
    archived = django_filters.BooleanFilter(help_text="Unset, archived records are listed with the rest.")

    def tagged(self, records: QuerySet[Any], name: str, _: str) -> QuerySet[Any]:
        return _tagged(records, self.request.query_params.getlist(name))
