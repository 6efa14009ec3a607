from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from django.db.models import Q

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from rollouts.schema import parse
from webapp.accounts.models import User
from webapp.environments.models import ConnectionTest, Dataset, Environment
from webapp.environments.services import Draft, create_environment, revise_environment, start_connection_test
from webapp.environments.starters import (
    answer_column,
    starter_images,
    starter_prompt,
    starter_reward,
    starters_for,
)
from webapp.pages.responses import whole_number
from webapp.pages.schema_forms import Input, Node, Option, Repeated, SchemaForm, Section, flatten, rows
from webapp.projects.choice import ProjectChoice
from webapp.projects.code import may_write_code
from webapp.projects.scope import usable

SELDOM_NEEDED = frozenset(
    {
        *("timeout", "capacity_timeout", "memory_mb", "max_processes", "max_file_mb", "concurrency"),
        *("function", "class_name", "max_result_chars", "max_tasks", "default_reward", "on_exception"),
        *("reset", "action_field", "json_actions", "observation_field", "observation_template"),
        *("factory_options", "adapter", "python_path", "task_column", "start_timeout", "idle_timeout"),
    }
)


class SecretFields:
    """A value is read from what was typed, and never put back into a field."""

    def __init__(self, typed: Mapping[str, Any], stored: Sequence[str]) -> None:
        self._typed = typed
        self.stored = {name: f"delete_secret.{name}" in typed for name in stored}
        """Whether each is marked to be deleted."""
        self.added = rows("secrets", typed, self._row, add="Add or replace a secret")

    def _row(self, name: str, path: str) -> Node:
        typed_name = self._typed.get(f"{name}.name", "").strip()
        # The services report a problem under the secret's name.
        path = f"secrets.{typed_name}" if typed_name else path
        again = "Enter it again: a value is never sent back to the browser." if typed_name else ""
        return Section(
            name=name,
            layout="pair",
            children=[
                Input(name=f"{name}.name", label="Variable", text=typed_name, required=True),
                Input(
                    name=f"{name}.value", path=path, label="Value", widget="secret", help=again, required=True
                ),
            ],
        )

    def changes(self) -> dict[str, str | None]:
        added: dict[str, str] = {}
        for row in self.added.items:
            name, value = (
                self._typed.get(part.name, "").replace("\r\n", "\n").strip() for part in row.parts()
            )
            if name in added:
                raise InvalidInput({f"secrets.{name}": "This name is given twice."})
            if name or value:
                added[name] = value
        return {**{name: None for name, is_marked in self.stored.items() if is_marked}, **added}


class EnvironmentForm(SchemaForm):
    def __init__(self, typed: Mapping[str, Any], environment: Environment | None) -> None:
        self.environment = environment
        # Archived datasets and runs' discovered tasks would crowd the list, so only those chosen are in it.
        chosen_ids = [whole_number(typed.get(field)) or 0 for field in ("dataset", "eval_dataset")]
        offered = Dataset.objects.filter(Q(discovered=False, archived=False) | Q(pk__in=chosen_ids)).order_by(
            "-id"
        )
        offered = offered.filter(project=environment.project_id) if environment else usable(offered)
        self.datasets = {str(dataset.pk): dataset for dataset in offered}
        self.project = ProjectChoice(typed.get("project", ""), blank="The dataset's")
        options = [Option(pk, f"{each.name} ({each.row_count:,} rows)") for pk, each in self.datasets.items()]
        self.secrets = SecretFields(typed, environment.secret_names if environment else [])
        own = [
            Input(name="name", label="Name", required=True),
            self.project.input,
            Input(
                name="dataset",
                label="Training dataset",
                help="Some providers have tasks of their own, and need none.",
                widget="select",
                options=[Option("", "None: the provider's own tasks"), *options],
            ),
            Input(
                name="eval_dataset",
                label="Held-out dataset",
                help="Tasks that are never trained on, to tell learning from memorising.",
                widget="select",
                options=[Option("", "None"), *options],
            ),
        ]
        chosen = self.datasets.get(typed.get("dataset", ""))
        super().__init__(
            EnvironmentSpec,
            typed,
            own=own,
            lists=[self.secrets.added],
            folded=SELDOM_NEEDED,
            starters=starters_for(chosen),
        )
        self.prompt, self.provider, self.rewards = self.take("prompt", "provider", "rewards")
        self.files = self.take("files", "files_archive")
        cast(Repeated, self.rewards).add = "Add a reward"

    @property
    def guesses(self) -> dict[str, dict[str, Any]]:
        """For each dataset, what the form's script needs when it is chosen."""
        return {
            pk: {
                "columns": dataset.columns,
                "heldOut": str(dataset.held_out_id or ""),
                "prompt": starter_prompt(dataset),
                "images": starter_images(dataset),
                "answer": answer_column(dataset),
                "answerInCode": f"[{answer_column(dataset)!r}]",
            }
            for pk, dataset in self.datasets.items()
        }

    @property
    def folds(self) -> list[Any]:
        return self.rest("Everything else")

    def draft(self) -> Draft:
        return Draft(
            name=self.own["name"].text,
            dataset=self._dataset("dataset"),
            eval_dataset=self._dataset("eval_dataset"),
            spec=self.settings(),
            secrets=self.secrets.changes(),
        )

    def values(self) -> dict[str, Any]:
        """Mistakes come first, since with them nobody can tell which fields were changed."""
        parse(EnvironmentSpec, self.settings())
        return edited_values(self.draft())

    def save(self, user: User) -> Environment:
        if self.environment:
            return revise_environment(self.environment, self.draft(), user=user)
        return create_environment(self.draft(), user=user, project=self.project.chosen())

    def test(self, user: User) -> ConnectionTest:
        return start_connection_test(
            self.draft(), environment=self.environment, user=user, project=self.project.chosen()
        )

    def _dataset(self, field: str) -> Dataset | None:
        chosen = self.own[field].text
        if chosen and chosen not in self.datasets:
            raise InvalidInput({field: "This dataset no longer exists."})
        return self.datasets.get(chosen)


def edited_values(draft: Draft) -> dict[str, Any]:
    """By the form's top-level fields. With defaults filled in, what was typed compares with what was stored."""
    spec = draft.spec
    with suppress(InvalidInput):  # Saving it reports that.
        spec = parse(EnvironmentSpec, spec).model_dump(mode="json")
    datasets = {"dataset": draft.dataset, "eval_dataset": draft.eval_dataset}
    return (
        {"name": draft.name} | {key: each and f"{each} ({each.pk})" for key, each in datasets.items()} | spec
    )


def as_typed(environment: Environment) -> dict[str, str]:
    revision = environment.revision
    own = {"name": environment.name, "dataset": revision.dataset_id, "eval_dataset": revision.eval_dataset_id}
    return flatten({**revision.spec, **own})


def first_draft(dataset_id: str | None, user: User) -> dict[str, str]:
    """A new environment that already fits the dataset: the one asked for, or else the newest."""
    offered = usable(Dataset.objects.all())
    newest = offered.filter(discovered=False, archived=False).order_by("-id")
    dataset = offered.filter(pk=whole_number(dataset_id) or 0).first() or newest.first()
    if dataset is None:
        return {}
    draft = {
        "dataset": str(dataset.pk),
        "eval_dataset": str(dataset.held_out_id or ""),
        "prompt.user": starter_prompt(dataset),
        "prompt.images": starter_images(dataset),
    }
    if may_write_code(user):
        draft |= {"rewards.0.kind": "python", "rewards.0.code": starter_reward(dataset)}
    else:
        draft |= {"rewards.0.kind": "exact_match", "rewards.0.column": answer_column(dataset) or ""}
    return draft
