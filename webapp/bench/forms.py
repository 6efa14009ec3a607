from collections.abc import Mapping
from typing import Any, cast

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from trainer.config import RunConfig
from webapp.accounts.models import User
from webapp.bench.models import Rescore, Trial
from webapp.bench.repair import fork_checkpoint, fork_name, start_rescore
from webapp.bench.trials import dataset_of, save_rewards, start_trial, uses_of
from webapp.environments.models import Environment, Revision
from webapp.environments.starters import starters_for
from webapp.launching.outline import without_defaults
from webapp.pages.responses import whole_number
from webapp.pages.schema_forms import Input, Option, Repeated, SchemaForm, flatten
from webapp.runs.models import Checkpoint, Run, RunEnvironment

OFFERED = 50
SELDOM_NEEDED = frozenset({"timeout", "memory_mb", "concurrency", "function"})
FORK_ESSENTIALS = ("steps", "groups_per_step", "group_size", "sampling.max_tokens", "optimizer.learning_rate")


def _number(node: Input) -> int | None:
    text = node.text.strip()
    if text and (whole_number(text) is None or int(text) >= 2**31):
        raise InvalidInput({node.path: "It must be a whole number."})
    return int(text) if text else None


def _revision_input(name: str, label: str, played: RunEnvironment) -> Input:
    revisions = Revision.objects.filter(environment=played.revision.environment_id).order_by("-number")
    numbers = list(revisions.values_list("number", flat=True))
    remarks = {numbers[0]: " (newest)", played.revision.number: " (as in the run)"}
    options = [Option(str(number), f"Revision {number}{remarks.get(number, '')}") for number in numbers]
    return Input(name=name, label=label, widget="select", options=options)


class BenchForm(SchemaForm):
    """An environment's rewards, and what to try them on."""

    def __init__(
        self, typed: Mapping[str, Any], environment: Environment, came_from: str | None = None
    ) -> None:
        self.environment, self.dataset = environment, dataset_of(environment)
        self.on_stored, self.probes = typed.get("source") == "stored", "probe" in typed
        uses = uses_of(environment).select_related("run")
        asked = uses.filter(run=whole_number(typed.get("run")) or 0)
        self.runs = {str(use.run_id): use.run for use in (*uses[:OFFERED], *asked)}
        players = Run.objects.filter(environments__revision__environment=environment)
        self.origin = players.filter(pk=whole_number(came_from) or 0).first()
        """The run whose page led here."""
        options = [Option(pk, f"{run.name} (#{pk})") for pk, run in self.runs.items()]
        own = [
            Input(name="task", label="Task", default="0"),
            Input(name="answer", label="Answer", widget="text", default="A reply that a model might give"),
            Input(name="run", label="Run", widget="select", options=options),
            Input(name="step", label="Step", default="Last"),
        ]
        super().__init__(
            EnvironmentSpec, typed, own=own, folded=SELDOM_NEEDED, starters=starters_for(self.dataset)
        )
        self.rewards = cast(Repeated, self.take("rewards")[0])
        self.rewards.add = "Add a reward"

    @property
    def run(self) -> Run | None:
        return self.runs.get(self.own["run"].text)

    def save(self, user: User) -> Environment:
        return save_rewards(self.environment, self.rewards.value(), user=user)

    def start_trial(self, user: User) -> Trial:
        subject: dict[str, Any]
        if not self.on_stored:
            subject = {"answer": self.own["answer"].text, "task": _number(self.own["task"]) or 0}
        elif self.run:
            subject = {"run": self.run, "step": _number(self.own["step"])}
        else:
            raise InvalidInput({"run": "Choose a run."})
        return start_trial(
            self.environment, user=user, rewards=self.rewards.value(), probe=self.probes, **subject
        )


class RescoreForm:
    def __init__(self, typed: Mapping[str, Any], played: RunEnvironment) -> None:
        self.played = played
        self.inputs = [
            _revision_input("revision", "Score with the rewards of", played),
            Input(name="first_step", label="From step", default="0"),
            Input(name="last_step", label="To step", default="Last"),
        ]
        for node in self.inputs:
            node.text = typed.get(node.name, "")

    def start(self, user: User) -> Rescore:
        given: dict[str, Any] = {node.name: _number(node) for node in self.inputs if node.text.strip()}
        return start_rescore(
            self.played.run, user=user, environment=self.played.revision.environment, **given
        )

    def add_problems(self, problems: Mapping[str, str]) -> None:
        for node in self.inputs:
            node.problems = [text for name, text in problems.items() if name == node.name]


class ForkForm(SchemaForm):
    def __init__(self, typed: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.revisions = [
            _revision_input(f"revisions.{played.position}", f"Environment: {played.name}", played)
            for played in checkpoint.run.environments.select_related("revision")
        ]
        name = Input(name="name", label="Name", default=fork_name(checkpoint))
        super().__init__(RunConfig, typed, own=[name, *self.revisions], under="config")
        self.take("config.model")
        self.essentials = self.take(*(f"config.{name}" for name in FORK_ESSENTIALS))
        self.folds = self.rest("Everything else")

    def settings(self) -> dict[str, Any]:
        """The parent's were filled in, so one that is blank was cleared, and must not be inherited."""
        cleared: dict[str, Any] = {
            "chat_template": None,
            "chat_template_kwargs": {},
            "processor_kwargs": {},
            "tool_call_format": "auto",
        }
        return {**cleared, **super().settings()}

    @classmethod
    def prefilled(cls, checkpoint: Checkpoint, asked: Mapping[str, Any]) -> "ForkForm":
        return cls(
            {**flatten(without_defaults(checkpoint.run.parsed_config()), "config"), **asked}, checkpoint
        )

    def launch(self, user: User) -> Run:
        return fork_checkpoint(
            self.checkpoint,
            user=user,
            name=self.own["name"].text,
            config=self.settings(),
            revisions=[_number(node) for node in self.revisions],
        )
