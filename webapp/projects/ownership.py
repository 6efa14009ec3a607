"""Which project a record belongs to. It is read off the foreign keys, so a new model declares nothing."""

import functools

from django.db.models import Model

from webapp.accounts.models import Project
from webapp.records import Deletable


@functools.cache
def project_path(model: type[Model]) -> str | None:
    """The lookup that gives a record's project id. None for what belongs to the whole instance."""
    # A key that may be null would hide the rows that lack it, so it is the last resort.
    return _shortest_path(model, nullable=False) or _shortest_path(model, nullable=True)


def _shortest_path(model: type[Model], *, nullable: bool) -> str | None:
    reached: list[tuple[type[Model], list[str]]] = [(model, [])]
    for current, path in reached:
        if current is Project:
            return "__".join(path) or "pk"
        for field in current._meta.concrete_fields:
            target = field.related_model
            is_followed = isinstance(target, type) and (nullable or not field.null)
            if is_followed and all(target is not seen for seen, _ in reached):
                reached.append((target, [*path, field.name]))  # type: ignore[arg-type]
    return None


def project_id_of(record: Model) -> int | None:
    """Of a record that need not be saved yet."""
    if isinstance(record, Project):
        return record.pk
    if (path := project_path(type(record))) is None:
        return None
    *parents, last = path.split("__")
    for name in parents:
        if (record := getattr(record, name)) is None:
            return None
    project_id: int | None = getattr(record, f"{last}_id")
    return project_id


@functools.cache
def deletable_parents(model: type[Model]) -> list[tuple[str, type[Model]]]:
    """Those on the way to its project whose deletion hides it, each with the lookup that leads there."""
    parents: list[tuple[str, type[Model]]] = []
    names = (project_path(model) or "pk").split("__")
    for depth, name in enumerate(names, 1):
        if name == "pk" or (
            name == "project" and issubclass(model, Deletable)
        ):  # It is marked with its project.
            break
        model = model._meta.get_field(name).related_model  # type: ignore[assignment]
        if issubclass(model, Deletable):
            parents.append(("__".join(names[:depth]), model))
    return parents
