from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import EvaluationConfig, RunConfig
from webapp.accounts.models import User
from webapp.environments.models import Environment
from webapp.errors import MAX_NAME_LENGTH
from webapp.launching.grid_fields import GridFields
from webapp.launching.memory import Planning, plan_run
from webapp.launching.models import Preflight, Sweep
from webapp.launching.outline import Launch, outlined
from webapp.launching.presets import SUGGESTED_MODEL
from webapp.launching.services import start_preflight
from webapp.launching.sweeps import launch_sweep
from webapp.pages.schema_forms import Input, Node, Option, SchemaForm, Section, flatten, rows
from webapp.pages.schema_forms.texts import text_of
from webapp.projects.scope import usable
from webapp.run_files.grids import parse_each, with_values
from webapp.runs import services
from webapp.runs.forms import typed_priority
from webapp.runs.mixing import MixEntry, mix_of
from webapp.runs.models import Checkpoint, Run

TRAINING_ESSENTIALS = (
    "steps",
    "groups_per_step",
    "group_size",
    "sampling.max_tokens",
    "optimizer.learning_rate",
)
EVALUATION_ESSENTIALS = ("eval.tasks", "eval.samples", "eval.temperature", "eval.max_tokens")


class LaunchForm(SchemaForm):
    """Launches training, or an evaluation of a named model or of `checkpoint`."""

    def __init__(self, typed: Mapping[str, Any], *, evaluates: bool, checkpoint: Checkpoint | None) -> None:
        self.evaluates, self.checkpoint = evaluates, checkpoint
        self.schema = EvaluationConfig if evaluates else RunConfig
        offered = usable(Environment.objects.select_related("project").order_by("-id"))
        chosen = {typed[name] for name in typed if name.rpartition(".")[2] == "environment"}
        environments = [each for each in offered if not each.archived or str(each.pk) in chosen]
        self.environments = {str(environment.pk): environment for environment in environments}
        is_mixed = len({environment.project_id for environment in environments}) > 1
        options = [
            Option(pk, f"{each.name} ({each.project})" if is_mixed else each.name)
            for pk, each in self.environments.items()
        ]
        self._options, self._typed = [Option("", "Choose one"), *options], typed
        if "environment" in typed and typed["environment"] not in self.environments:
            options = self._options  # Or the browser would choose the first, which nobody asked for.
        own = [
            Input(name="environment", label="Environment", widget="select", options=options, required=True),
            Input(name="name", label="Name", help="The environment's name and a number, unless set."),
            Input(name="priority", label="Priority", default="0", help="Higher starts sooner."),
        ]
        # The first of a mix is the page's own field, so that one environment needs no list.
        own.append(Input(name="weight", label="Weight", default="1"))
        self.others = rows("others", typed, self._other, add="Mix in another environment")
        self.grid = GridFields(self.schema, typed)
        super().__init__(self.schema, typed, own=own, lists=[self.others, self.grid], under="config")
        for position, inputs in enumerate(self._mix_inputs() if self.others.items else ()):
            for node in inputs:
                node.path = f"environments.{position}.{node.key}"
        (self.model,) = self.take("config.model")
        essentials: tuple[str, ...] = EVALUATION_ESSENTIALS if evaluates else TRAINING_ESSENTIALS
        if not evaluates and typed.get(
            "config.epochs"
        ):  # It then decides the length, and must not hide in a fold.
            essentials = ("epochs", *essentials)
        self.essentials = self.take(*(f"config.{name}" for name in essentials))
        self.folds = [self.grid, self._placement(), self._conversation(), *self.rest("Everything else")]

    @classmethod
    def of(cls, launch: Launch, asked: Mapping[str, str] | None = None) -> Self:
        typed = flatten(launch.config, "config") | {
            "environment": "",
            "name": launch.name,
            "priority": str(launch.priority or ""),
        }
        typed |= GridFields.texts(launch.grid or {})
        for position, (environment, weight) in enumerate(launch.mix):
            row = f"others.{position - 1}." if position else ""
            typed |= {f"{row}environment": str(environment), f"{row}weight": text_of(weight)}
        checkpoint = Checkpoint.objects.get(pk=launch.checkpoint) if launch.checkpoint else None
        return cls(
            {**typed, **(asked or {})}, evaluates=launch.kind == Run.Kind.EVALUATION, checkpoint=checkpoint
        )

    @property
    def query(self) -> str:
        """Tells the view that it is sent to what kind of form it is."""
        if self.checkpoint:
            return f"?checkpoint={self.checkpoint.pk}"
        return "?kind=evaluation" if self.evaluates else ""

    def unshown(self) -> dict[str, str]:
        """What was typed for training, which an evaluation's form carries for the way back."""
        shown = {node.name for node in self.nodes()}
        typed = {name: self._typed[name] for name in self._typed if name.startswith("config.")}
        return {name: text for name, text in typed.items() if self.evaluates and text and name not in shown}

    def _other(self, name: str, path: str) -> Node:
        inputs = [
            Input(name=f"{name}.environment", label="Environment", widget="select", options=self._options),
            Input(name=f"{name}.weight", label="Weight", default="1"),
        ]
        for node in inputs:
            node.text = self._typed.get(node.name, "")
        return Section(name=name, children=list(inputs), layout="weighted")

    def _placement(self) -> Node:
        names = ["device", "precision", "base_weights"]
        names += [] if self.evaluates else ["placement", "collectors"]
        # Copies, since a part that was taken is not shown among the children of any section.
        inputs = [replace(node, placed=False) for node in self.take(*(f"config.{name}" for name in names))]
        return Section(name="hardware", label="Hardware", help="What it runs on, and where.", children=inputs)

    def _conversation(self) -> Node:
        names = ("chat_template_kwargs", "chat_template", "tool_call_format", "processor_kwargs")
        taken = self.take(*(f"config.{name}" for name in names))
        inputs = [replace(node, placed=False) for node in taken]
        about = "Turn thinking off, give a base model a template, or limit images' sizes."
        return Section(name="conversation", label="Chat template and images", help=about, children=inputs)

    def _mix_inputs(self) -> list[Sequence[Input]]:
        others = (cast(Sequence[Input], item.parts()) for item in self.others.items)
        return [(self.own["environment"], self.own["weight"]), *others]

    def _mix(self) -> list[MixEntry]:
        for chosen, _ in self._mix_inputs():
            if chosen.text not in self.environments:
                raise InvalidInput({chosen.path: "Choose an environment."})
        if not self.others.items:
            return [MixEntry(self.environments[self.own["environment"].text])]
        return mix_of(
            [
                {"environment": int(chosen.text), "weight": weight.text.strip() or 1}
                for chosen, weight in self._mix_inputs()
            ]
        )

    def _fields(self) -> dict[str, Any]:
        mix = self._mix()
        return {
            "name": self.own["name"].text.strip() or _numbered(mix[0].environment),
            "mix": mix,
            "config": self.settings(),
            "priority": typed_priority(self.own["priority"].text or "0"),
        }

    @property
    def kind(self) -> str:
        return Run.Kind.EVALUATION if self.evaluates else Run.Kind.TRAINING

    def launch(self, user: User) -> Run | Sweep:
        if grid := self.grid.value():
            return launch_sweep(
                **self._fields(), grid=grid, user=user, kind=self.kind, checkpoint=self.checkpoint
            )
        if self.evaluates:
            return services.launch_evaluation(**self._fields(), user=user, checkpoint=self.checkpoint)
        return services.launch_training(**self._fields(), user=user)

    def preflight(self, user: User) -> Preflight:
        return start_preflight(**self._fields(), grid=self.grid.value(), user=user)

    def memory_plans(self, user: User) -> Planning:
        """Of a sweep, for its first run."""
        config = self.settings()
        if grid := self.grid.value():
            config = with_values(config, parse_each(self.schema, config, grid)[0][0])
        return plan_run(config, self._mix()[0].environment.project_id, user)

    def outline(self) -> Launch:
        checkpoint = self.checkpoint.pk if self.checkpoint else None
        return outlined(**self._fields(), kind=self.kind, checkpoint=checkpoint, grid=self.grid.value())

    def resolved(self) -> dict[str, str]:
        """Every setting as the run would have it, since some defaults depend on other settings."""
        config = parse(self.schema, {**self.settings(), "model": SUGGESTED_MODEL})
        return flatten(config.model_dump(mode="json"), "config")


def _numbered(environment: Environment) -> str:
    number = f" {Run.objects.filter(environments__revision__environment=environment).count() + 1}"
    return environment.name[: MAX_NAME_LENGTH - len(number)] + number
