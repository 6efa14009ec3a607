"""The base of every settings class, and validation errors in plain words."""

import difflib
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from rollouts.errors import InvalidInput


class Settings(BaseModel):
    """Frozen, with unknown keys refused. A field's docstring is its help in forms, the API and the docs."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


S = TypeVar("S", bound=Settings)


def parse(schema: type[S], data: Any, *, under: str = "") -> S:
    """Validates `data`, or raises `InvalidInput` with each problem under its dotted name."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        problems = [_explain(schema, detail) for detail in error.errors()]
    except InvalidInput as error:
        problems = list(error.problems.items())
    raise InvalidInput({".".join(filter(None, [under, field])): text for field, text in problems})


def _explain(schema: type[Settings], detail: ErrorDetails) -> tuple[str, str]:
    path, owner = _locate(schema, detail["loc"])
    context = detail.get("ctx", {})
    if detail["type"] in ("union_tag_invalid", "union_tag_not_found"):
        path.append(context["discriminator"].strip("'"))
    match detail["type"]:
        case "extra_forbidden":
            known = list(owner.model_fields)
            guess = difflib.get_close_matches(path[-1], known, n=1)
            hint = f"Did you mean '{guess[0]}'?" if guess else f"The settings here are: {', '.join(known)}."
            text = f"Unknown setting. {hint}"
        case "union_tag_invalid":
            text = f"Unknown value '{context['tag']}'. Choose one of {context['expected_tags']}."
        case "missing" | "union_tag_not_found":
            text = "This is required."
        case "model_type" | "model_attributes_type":
            text = "This should be a mapping of settings."
        case "value_error":
            text = str(context["error"])
        case _:
            text = f"{detail['msg']}."
    return ".".join(path), text


def _locate(schema: type[Settings], location: tuple[int | str, ...]) -> tuple[list[str], type[Settings]]:
    """The path as the user wrote it (pydantic inserts unions' tags), and the class that owns its end."""
    path: list[str] = []
    owner, candidates = schema, [schema]
    for part in location:
        if isinstance(part, str) and len(candidates) > 1:
            candidates = [candidate for candidate in candidates if part in _tags(candidate)]
            continue
        path.append(str(part))
        if isinstance(part, str) and candidates:
            owner = candidates[0]
            field = owner.model_fields.get(part)
            candidates = list(settings_within(field.annotation)) if field else []
    return path, owner


def _tags(schema: type[Settings]) -> tuple[str, ...]:
    return get_args((schema.model_fields.get("kind") or schema.model_fields["name"]).annotation)


def settings_within(annotation: Any) -> Iterator[type[Settings]]:
    """The settings classes that an annotation mentions, through unions and lists."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for argument in get_args(annotation):
        yield from settings_within(argument)
