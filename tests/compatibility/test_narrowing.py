"""The comparison itself: one case for each way to narrow, and to widen."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import typer

from tests.compatibility.narrowing import api_breaks, changes, surface_breaks
from tests.compatibility.surface import commands, public

TEXT, WHOLE, NUMBER, NULL = ({"type": each} for each in ("string", "integer", "number", "null"))


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def listing(items, **more):
    return {"type": "array", "items": items, **more}


def api(takes=TEXT, gives=TEXT, components=None, **operation):
    def body(schema):
        return {"content": {"application/json": {"schema": schema}}}

    post = {
        "operationId": "runs_create",
        "tags": ["runs"],
        "security": [{"token": []}, {"cookie": []}],
        "parameters": [{"name": "after", "in": "query", "schema": WHOLE}],
        "requestBody": body(takes),
        "responses": {"201": body(gives)},
    }
    return {"paths": {"/runs/": {"post": post | operation}}, "components": {"schemas": components or {}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def only(breaks):
    [found] = set(breaks)
    return found


# Each is wider on the left.
SENT = [
    (record(a=TEXT), record(), "a is gone"),
    (record(a=TEXT), record("a", a=TEXT), "a is newly required"),
    (record(a=record(b=NUMBER)), record(a=record(b=WHOLE)), "a.b no longer takes number"),
    ({"anyOf": [TEXT, NULL]}, TEXT, "no longer takes null"),
    ({"type": ["string", "integer"]}, TEXT, "no longer takes integer"),
    ({}, TEXT, "no longer takes any"),
    (TEXT | {"enum": ["a", "b"]}, TEXT | {"enum": ["a"]}, "has lost 'b'"),
    (TEXT | {"enum": ["a", "b"]}, TEXT | {"const": "b"}, "has lost 'a'"),
    (TEXT, TEXT | {"enum": ["a"]}, "takes only"),
    (WHOLE | {"minimum": 0}, WHOLE | {"minimum": 1}, "tighter minimum"),
    (NUMBER | {"minimum": 0}, NUMBER | {"exclusiveMinimum": 0}, "tighter minimum"),
    (WHOLE | {"maximum": 9}, WHOLE | {"maximum": 8}, "tighter maximum"),
    (WHOLE, WHOLE | {"exclusiveMaximum": 8}, "tighter maximum"),
    ({"anyOf": [WHOLE, NULL]}, {"anyOf": [WHOLE | {"maximum": 8}, NULL]}, "tighter maximum"),
    (TEXT, TEXT | {"minLength": 1}, "tighter minLength"),
    (TEXT | {"maxLength": 9}, TEXT | {"maxLength": 8}, "tighter maxLength"),
    (listing(TEXT), listing(TEXT, minItems=1), "tighter minItems"),
    (listing(TEXT), listing(TEXT, maxItems=1), "tighter maxItems"),
    (record(), record() | {"maxProperties": 1}, "tighter maxProperties"),
    (TEXT, TEXT | {"pattern": "a"}, "new pattern"),
    (TEXT, TEXT | {"format": "uri"}, "new format"),
    (listing(NUMBER), listing(WHOLE), "items no longer takes number"),
    (record(), record() | {"additionalProperties": False}, "refuses other keys"),
    (record(), record() | {"additionalProperties": TEXT}, "values no longer takes any"),
    (WHOLE | {"default": 1}, WHOLE, "default is gone"),
    (record() | {"default": {"a": 1, "b": 2}}, record() | {"default": {"a": 1}}, "default.b is gone"),
]
# Each promises more on the left.
RECEIVED = [
    (record(a=TEXT), record(), "a is gone"),
    (record("a", a=TEXT), record(a=TEXT), "a may be missing"),
    (TEXT, {"type": ["string", "null"]}, "may be null"),
    (WHOLE, NUMBER, "may be number"),
    (TEXT, {}, "may be any"),
    (listing(record(a=TEXT)), listing(record()), "items.a is gone"),
    (TEXT | {"enum": ["a", "b"]}, TEXT | {"enum": ["a"]}, "has lost 'b'"),
    (TEXT | {"format": "date-time"}, TEXT, "no longer a date-time"),
]


@pytest.mark.parametrize(("wide", "narrow", "complaint"), SENT)
def test_a_request_may_widen_and_not_narrow(wide, narrow, complaint):
    assert complaint in only(api_breaks(api(takes=wide), api(takes=narrow)))
    assert not list(api_breaks(api(takes=narrow), api(takes=wide)))


@pytest.mark.parametrize(("more", "less", "complaint"), RECEIVED)
def test_an_answer_may_promise_more_and_not_less(more, less, complaint):
    assert complaint in only(api_breaks(api(gives=more), api(gives=less)))
    assert not list(api_breaks(api(gives=less), api(gives=more)))


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (api(takes=WHOLE), "no longer takes string"),
        (api(gives=WHOLE), "may be integer"),
        (api(operationId="runs_launch"), "operationId was"),
        (api(security=[{"token": []}]), "no longer admits cookie"),
        (api(parameters=[]), "after in query is gone"),
        (api(parameters=[{"name": "after", "in": "query", "schema": WHOLE, "required": True}]), "required"),
        (api(requestBody={"content": {"text/csv": {}}}), "application/json is gone"),
        (api(responses={"200": {}}), "201 is gone"),
        (api() | {"paths": {"/runs/": {"get": {}}}}, "POST /runs/ is gone"),
    ],
)
def test_an_operation_keeps_its_shape(changed, complaint):
    assert complaint in only(api_breaks(api(), changed))


def test_a_default_stays_and_words_may_change():
    before = api(takes=WHOLE | {"default": 1, "description": "Steps."})
    assert "was 1 and is 2" in only(api_breaks(before, api(takes=WHOLE | {"default": 2})))
    assert not list(
        api_breaks(before, api(takes=WHOLE | {"default": 1, "title": "Updates"}, summary="Launch"))
    )


def test_a_component_keeps_its_name():
    before, after = (api(ref(name), components={name: record(a=TEXT)}) for name in ("Run", "Job"))
    assert only(api_breaks(before, after)) == "The schema Run is gone"


def test_a_component_is_compared_though_it_holds_itself_or_no_route_names_it():
    before, after = ({"Tree": record(size=size, left=ref("Tree"))} for size in (NUMBER, WHOLE))
    for takes in (ref("Tree"), TEXT):
        breaks = api_breaks(api(takes, components=before), api(takes, components=after))
        assert only(breaks) == "Tree.size no longer takes number"


def test_settings_may_widen_and_gain_a_kind_though_answers_repeat_them():
    def with_losses(**losses):
        kinds = {name: record(kind=TEXT | {"const": name}, cap=cap) for name, cap in losses.items()}
        union = {"oneOf": [ref(name) for name in kinds]}
        return api(union, union, kinds)

    one, two = with_losses(ppo=WHOLE), with_losses(ppo={"anyOf": [WHOLE, NULL]}, sapo=WHOLE)
    assert not list(api_breaks(one, two))
    assert {"The schema sapo is gone", "ppo.cap no longer takes null"} <= set(api_breaks(two, one))


def described(**sections):
    return {"names": {}, "migrations": {}, "calls": {}, "run file": {}, "python": {}} | sections


def test_names_and_migrations_may_only_be_added():
    one = described(names={"URL": ["/runs/"]}, migrations={"runs.0001": "aa"})
    two = described(names={"URL": ["/runs/", "/jobs/"]}, migrations={"runs.0001": "aa", "runs.0002": "bb"})
    assert not list(surface_breaks(one, two))
    assert list(surface_breaks(two, one)) == ["The URL /jobs/ is gone", "migration.runs.0002 is gone"]
    assert "was 'aa'" in only(surface_breaks(one, one | {"migrations": {"runs.0001": "cc"}}))


def with_command(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return described(calls=dict(commands(typer.main.get_command(app), "coppice")))


Port = Annotated[int, typer.Option("--port", "-p", max=9, envvar="PORT")]


def up(run: int, port: Port = 1): ...
def widened(job: int, other: Annotated[str, typer.Argument()] = "", at: Port = 1, quiet: bool = False): ...
def no_flag(run: int): ...
def no_short_flag(run: int, port: Annotated[int, typer.Option("--port", max=9, envvar="PORT")] = 1): ...
def no_variable(run: int, port: Annotated[int, typer.Option("--port", "-p", max=9)] = 1): ...
def lower(run: int, port: Annotated[int, typer.Option("--port", "-p", max=8, envvar="PORT")] = 1): ...
def other_default(run: int, port: Port = 2): ...
def more_arguments(run: int, step: int, port: Port = 1): ...


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (no_flag, "--port is gone"),
        (no_short_flag, "-p is gone"),
        (no_variable, "x-variable is gone"),
        (lower, "tighter maximum"),
        (other_default, "was 1 and is 2"),
        (more_arguments, "argument 2 is newly required"),
    ],
)
def test_a_command_keeps_its_arguments_and_flags(changed, complaint):
    assert complaint in "\n".join(surface_breaks(with_command(up), with_command(changed)))


def test_a_command_may_gain_flags_and_rename_its_parameters():
    assert not list(surface_breaks(with_command(up), with_command(widened)))


def with_class(*bases, **members):
    made = type("Policy", bases, {"__module__": "rollouts", **members})
    return described(python={"Policy": public(dataclass(made) if "__annotations__" in members else made)})


async def chat(self, text: str, mode: Literal["a", "b"] = "a") -> str: ...
async def wider(self, text: str | None, mode: str = "a", more: int = 0, *, seed: int = 0) -> str: ...
async def renamed(self, prompt: str, mode: Literal["a", "b"] = "a") -> str: ...
async def reordered(self, mode: Literal["a", "b"] = "a", text: str = "") -> str: ...
async def by_keyword(self, text: str, *, mode: Literal["a", "b"] = "a") -> str: ...
async def demanding(self, text: str, mode: Literal["a", "b"] = "a", *, seed: int) -> str: ...
async def fewer_modes(self, text: str, mode: Literal["a"] = "a") -> str: ...
async def other_mode(self, text: str, mode: Literal["a", "b"] = "b") -> str: ...
async def nullable(self, text: str, mode: Literal["a", "b"] = "a") -> str | None: ...
def blocking(self, text: str, mode: Literal["a", "b"] = "a") -> str: ...


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (renamed, "chat.text is gone"),
        (reordered, "no longer begins with text, mode"),
        (by_keyword, "no longer begins with text, mode"),
        (demanding, "seed is newly required"),
        (fewer_modes, "has lost 'b'"),
        (other_mode, "mode.default was"),
        (nullable, "chat() may be null"),
        (blocking, "x-async was True"),
        (None, "chat is gone"),
    ],
)
def test_a_method_keeps_its_signature(changed, complaint):
    assert complaint in "\n".join(surface_breaks(with_class(chat=chat), with_class(chat=changed)))


def test_a_class_may_gain_methods_and_optional_fields():
    assert not list(surface_breaks(with_class(chat=chat), with_class(chat=wider, ask=chat)))
    one, two = with_class(__annotations__={"a": int}), with_class(__annotations__={"a": int, "b": int}, b=0)
    assert not list(surface_breaks(one, two))
    assert "rollouts.Policy.b is gone" in surface_breaks(two, one)


def test_a_class_stays_with_its_bases_and_asks_no_more_of_subclasses():
    assert only(surface_breaks(with_class(), described())) == "rollouts.Policy is gone"
    assert "no longer a ValueError" in only(surface_breaks(with_class(ValueError), with_class(Exception)))
    asking = with_class(ABC, close=abstractmethod(lambda self: None))
    assert "close is newly abstract" in only(surface_breaks(with_class(ABC), asking))


def test_a_stored_answer_may_only_gain_fields():
    answer = {"id": 1, "rows": [{"ok": True}]}
    assert not list(changes(answer, {"id": 1, "name": "", "rows": [{"ok": True, "why": None}]}, "run"))
    assert only(changes(answer, {"rows": [{"ok": True}]}, "run")) == "run.id is gone"
    assert only(changes(answer, {"id": 1, "rows": [{"ok": 1}]}, "run")) == "run.rows.0.ok was True and is 1"
    assert "run.rows was" in only(changes(answer, {"id": 1, "rows": []}, "run"))
