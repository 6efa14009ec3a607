"""The launch form's section that makes a sweep of it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from rollouts.errors import InvalidInput
from rollouts.schema import Settings, settings_within
from webapp.launching.run_files import write_values
from webapp.pages.schema_forms import Input, Node, Option, Section, rows
from webapp.run_files.grids import MAX_RUNS, SEED, Grid, typed_values


class GridFields(Section):
    def __init__(self, schema: type[Settings], typed: Mapping[str, Any]) -> None:
        self._names, self._typed = _setting_names(schema), typed
        about = "Such as `0, 1, 2`. Results are averaged over them."
        self._seeds = Input(name="seeds", path=f"grid.{SEED}", label="Seeds", help=about)
        self._seeds.text = typed.get("seeds", "")
        self._rows = rows("grid", typed, self._row, path="swept", add="Vary a setting")
        self._rows.label = "Settings to vary"
        self._rows.help = (
            f"One run for each combination, {MAX_RUNS} at most. These values replace the form's."
        )
        about = "Launch one run for each of several values and seeds."
        super().__init__(
            name="sweep", path="grid", label="Sweep", help=about, children=[self._seeds, self._rows]
        )

    @staticmethod
    def texts(grid: Grid) -> dict[str, str]:
        typed = {"seeds": write_values(grid[SEED])} if SEED in grid else {}
        for at, name in enumerate(name for name in grid if name != SEED):
            typed |= {f"grid.{at}.setting": name, f"grid.{at}.values": write_values(grid[name])}
        return typed

    def _row(self, name: str, _: str) -> Node:
        chosen, text = (self._typed.get(f"{name}.{key}", "") for key in ("setting", "values"))
        names = dict.fromkeys(filter(None, [*self._names, chosen]))
        options = [Option("", "Choose one"), *(Option(each, each) for each in names)]
        setting = Input(
            name=f"{name}.setting", label="Setting", widget="select", options=options, text=chosen
        )
        values = Input(name=f"{name}.values", label="Values", default="With commas between", text=text)
        if chosen:
            values.path = f"grid.{chosen}"
        return Section(name=name, children=[setting, values], layout="pair swept")

    def _pairs(self) -> list[Sequence[Input]]:
        return [cast(Sequence[Input], item.parts()) for item in self._rows.items]

    @property
    def changes(self) -> list[str]:
        typed = [
            *((setting.text, values.text) for setting, values in self._pairs()),
            (SEED, self._seeds.text),
        ]
        return [f"{name}: {text}" for name, text in typed if text.strip()]

    def value(self) -> Grid | None:
        grid: Grid = {}
        for setting, values in self._pairs():
            if setting.text in grid or setting.text == SEED:
                raise InvalidInput({setting.path: "This setting is varied twice."})
            if setting.text:
                grid[setting.text] = typed_values(values.text, values.path)
            elif values.text.strip():
                raise InvalidInput({setting.path: "Choose the setting that takes these values."})
        if self._seeds.text.strip():
            grid[SEED] = typed_values(self._seeds.text, self._seeds.path)
        return grid or None


@functools.cache
def _setting_names(schema: type[Settings]) -> list[str]:
    return sorted(set(_names_in(schema)) - {SEED})


def _names_in(schema: type[Settings]) -> Iterator[str]:
    for key, field in schema.model_fields.items():
        sections = list(settings_within(field.annotation))
        yield from (f"{key}.{name}" for section in sections for name in _names_in(section))
        if not sections or field.default is None:  # A section that can be off, as `lora` can.
            yield key
