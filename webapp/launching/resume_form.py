from collections.abc import Iterable, Mapping
from typing import Any, Self

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.config.changes import CHANGEABLE, LIMITS, differences, nested
from webapp.accounts.models import User
from webapp.launching.outline import without_defaults
from webapp.pages.responses import whole_number
from webapp.pages.schema_forms import Input, Node, Option, SchemaForm, flatten
from webapp.pages.schema_forms.texts import EMPTY
from webapp.runs.models import Run, RunEnvironment
from webapp.runs.resuming import resume_with

ESSENTIALS = (*LIMITS, "optimizer.learning_rate", "groups_per_step", "group_size", "sampling.max_tokens")


class ResumeForm(SchemaForm):
    """The settings that a run can change, and a revision for each of its environments."""

    def __init__(self, typed: Mapping[str, Any], run: Run) -> None:
        self.run, self.config = run, RunConfig.model_validate(run.config)
        self.revisions = [_revision_input(each) for each in run.environments.select_related("revision")]
        loss = {"config.loss.name": self.config.loss.name}
        super().__init__(RunConfig, {**typed, **loss}, own=self.revisions, under="config")
        for node in self.root.walk():
            node.placed = not _may_change(node)
            if isinstance(node, Input) and node.name in loss:  # It heads its section, so it is shown anyway.
                node.options = [Option(node.text, node.text)]
        self.essentials = self.take(*(f"config.{name}" for name in ESSENTIALS))
        self.folds = self.rest("Everything else")

    @classmethod
    def prefilled(cls, run: Run, asked: Mapping[str, Any]) -> Self:
        return cls({**_texts(run), **asked}, run)

    @classmethod
    def merged(cls, run: Run, typed: Mapping[str, Any], taken: Iterable[str]) -> Self:
        """What was typed, but for the fields `taken`, which are as the run now has them."""
        fields = {name if name.startswith("revisions.") else f"config.{name}" for name in taken}
        saved = {name: text for name, text in _texts(run).items() if name.removesuffix(EMPTY) in fields}
        return cls({name: text for name, text in typed.items() if name not in fields} | saved, run)

    def wanted(self) -> dict[str, Any]:
        """As `changeable_values` gives them."""
        return _changeable(self._wanted(), self._numbers())

    def resume(self, user: User) -> Run:
        return resume_with(self.run, user=user, config=self._changes(), revisions=self._numbers())

    def _wanted(self) -> RunConfig:
        """A blank field takes its default. Those that are not shown stay as they are."""
        typed = _leaves(self.settings())
        kept = _leaves(self.config.model_dump(mode="json"))
        whole = {name: value for name, value in kept.items() if name not in CHANGEABLE}
        whole |= {name: value for name, value in typed.items() if name in CHANGEABLE}
        return parse(RunConfig, nested(whole), under="config")

    def _changes(self) -> dict[str, Any]:
        wanted = self._wanted()
        changed = {name: each["new"] for name, each in differences(self.config, wanted).items()}
        return nested({name: getattr(wanted, name) for name in LIMITS} | changed)

    def _numbers(self) -> list[int | None]:
        for node in self.revisions:
            if whole_number(node.text) is None:
                raise InvalidInput({node.path: "Choose a revision."})
        return [whole_number(node.text) for node in self.revisions]


def changeable_values(run: Run) -> dict[str, Any]:
    """What the form edits, by dotted name."""
    numbers = run.environments.values_list("revision__number", flat=True)
    return _changeable(RunConfig.model_validate(run.config), numbers)


def _changeable(config: RunConfig, numbers: Iterable[int | None]) -> dict[str, Any]:
    settings = _leaves(config.model_dump(mode="json"))
    revisions = {f"revisions.{at}": number for at, number in enumerate(numbers)}
    return {name: value for name, value in settings.items() if name in CHANGEABLE} | revisions


def _texts(run: Run) -> dict[str, str]:
    config = RunConfig.model_validate(run.config)
    typed = flatten({**without_defaults(config), "steps": config.steps}, "config")
    return typed | {
        f"revisions.{each.position}": str(each.revision.number) for each in run.environments.all()
    }


def _may_change(node: Node) -> bool:
    return any(each.name.removeprefix("config.") in CHANGEABLE for each in node.walk())


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted name. Only sections with something that may change are taken apart."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        is_open = any(each.startswith(f"{prefix}{key}.") for each in CHANGEABLE)
        found |= _leaves(value, f"{prefix}{key}.") if is_open and value else {prefix + key: value}
    return found


def _revision_input(played: RunEnvironment) -> Input:
    numbers = list(played.revision.environment.revisions.order_by("-number").values_list("number", flat=True))
    remarks = {numbers[0]: " (newest)", played.revision.number: " (as now)"}
    return Input(
        name=f"revisions.{played.position}",
        label=f"Environment: {played.name}",
        widget="select",
        options=[Option(str(number), f"Revision {number}{remarks.get(number, '')}") for number in numbers],
        help="One with the same datasets, such as with a repaired reward.",
    )
