"""Writes of datasets and environments, for pages, the API and the command line alike."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, BinaryIO

from django.db import connection, transaction

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.images.references import hashes_in, images_in
from rollouts.schema import parse
from rollouts.types import Row
from webapp.accounts.models import Project, User
from webapp.environments.archives import check_archives
from webapp.environments.code import check_environment
from webapp.environments.encryption import encrypt
from webapp.environments.fingerprints import asked_columns, fingerprints
from webapp.environments.models import (
    ConnectionTest,
    Dataset,
    DatasetImage,
    Environment,
    Revision,
    Secret,
    Task,
)
from webapp.errors import MAX_NAME_LENGTH, checked_name
from webapp.images.store import hold_images
from webapp.projects import audit
from webapp.projects.code import require_code_permission
from webapp.projects.services import usual_project
from webapp.run_files.secrets import MAX_SECRETS, checked_secrets
from webapp.tables.table import invalid, row_name
from webapp.tables.upload import read_upload
from webapp.workers.scheduler import queue_job


def create_dataset(
    *,
    name: str,
    file: BinaryIO,
    filename: str,
    images: BinaryIO | None = None,
    sheet: str = "",
    reuse: bool | None = None,
    user: User,
    project: Project | None = None,
) -> Dataset:
    """If the project has this upload already, that dataset is returned, with `reused` set.

    Unless `reuse` says otherwise, that is only if it has this name too: who gives another name expects to find it.
    """
    name, project = checked_name(name), project or usual_project(user)
    digest = _digest_of(
        [file] if images is None else [file, images], PurePath(filename).suffix.lower(), sheet
    )
    same = Dataset.objects.filter(project=project, digest=digest, archived=False).order_by("id")
    if reuse is not False and (found := same.filter(name=name).last() or (reuse and same.last())):
        found.reused = True
        return found
    table = read_upload(file, filename, sheet, images)
    dataset = Dataset(project=project, name=name, created_by=user, columns=table.columns, digest=digest)
    return saved_with_rows(dataset, table.rows)


def _digest_of(files: list[BinaryIO], *options: str) -> str:
    digests = []
    for file in files:
        digest, start = hashlib.sha256(), file.tell()
        while block := file.read(2**20):
            digest.update(block)
        file.seek(start)
        digests.append(digest.hexdigest())
    return hashlib.sha256(json.dumps([digests, options]).encode()).hexdigest()


def keep_discovered(*, name: str, rows: Sequence[Row], project: Project, user: User | None) -> Dataset:
    """Stores the tasks that a provider gave to a run."""
    try:
        json.dumps(rows, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise CoppiceError(f"The tasks of {name} hold a value that JSON cannot: {error}.") from None
    columns = list(dict.fromkeys(column for row in rows for column in row))
    dataset = Dataset(
        project=project, name=name[:MAX_NAME_LENGTH], created_by=user, columns=columns, discovered=True
    )
    return saved_with_rows(dataset, rows)


@transaction.atomic
def saved_with_rows(dataset: Dataset, rows: Sequence[Row]) -> Dataset:
    dataset.row_count = len(rows)
    dataset.save()
    audit.note("create", dataset)
    stored = Task._meta.get_field("data").get_prep_value
    # COPY streams, where an INSERT of wide rows would be held several times over on both sides.
    statement = f"COPY {Task._meta.db_table} (dataset_id, index, data) FROM STDIN"
    with_images = {}
    with connection.wrap_database_errors, connection.cursor() as cursor, cursor.copy(statement) as copy:
        for index, row in enumerate(rows):
            copy.write_row((dataset.pk, index, text := stored(row)))
            if '"sha256"' in text:
                with_images[index] = row
    if with_images:
        keep_images(dataset, with_images)
        filled = {column for row in with_images.values() for column, value in row.items() if hashes_in(value)}
        dataset.image_columns = [column for column in dataset.columns if column in filled]
        dataset.save(update_fields=["image_columns"])
    fingerprints(dataset, asked_columns(dataset), rows)  # Now, so that its page need not wait.
    return dataset


def keep_images(dataset: Dataset, rows: Mapping[int, Row]) -> None:
    """Stores those that its rows carry. One that a row only names must be in the project already."""
    values = list(rows.values())
    held = hold_images(dataset.project_id, hashes_in(values), images_in(values))
    for index, row in rows.items():
        if missing := set(hashes_in(row)) - held.keys():
            problem = f"the project has no image with the hash {min(missing)[:12]}. Give it as a data: URL"
            raise invalid(f"{row_name(index)}: {problem}")
    uses = (DatasetImage(dataset=dataset, image_id=id_) for id_ in held.values())
    DatasetImage.objects.bulk_create(uses, 5000)


@dataclass(frozen=True, kw_only=True)
class Draft:
    """An environment as a user gave it, not yet checked."""

    name: str
    dataset: Dataset | None = None
    eval_dataset: Dataset | None = None
    spec: dict[str, Any] = field(default_factory=dict)
    """The fields of `EnvironmentSpec`."""
    secrets: Any = field(default_factory=dict, repr=False)
    """Changes to the stored ones: a value by name, or None to delete."""

    def project(self, user: User) -> Project:
        """Where it belongs unless a project is named."""
        dataset = self.dataset or self.eval_dataset
        return dataset.project if dataset else usual_project(user)

    def content(self, project_id: int, user: User, current: Revision | None) -> dict[str, Any]:
        """What a revision holds, checked. `current` has what the user may keep without having to write it."""
        parsed = parse(EnvironmentSpec, self.spec)
        if self.dataset is None and not parsed.provider.has_tasks:
            problem = (
                f"Choose a dataset, since provider '{parsed.provider.kind}' has no tasks of its own here."
            )
            raise InvalidInput({"dataset": problem})
        datasets = {"dataset": self.dataset, "eval_dataset": self.eval_dataset}
        for name, table in datasets.items():
            if table and table.project_id != project_id:
                raise InvalidInput({name: f"Dataset '{table.name}' belongs to another project."})
            if table:
                parsed.check_columns(table.columns, table.name)
        content: dict[str, Any] = {**datasets, "spec": parsed.model_dump(mode="json")}
        check_environment(
            content, {name: getattr(current, name) for name in content} if current else None, user
        )
        check_archives(content["spec"], project_id)
        # A variable such as PYTHONPATH decides what a program runs.
        variables = {f"secrets.{name}": "A secret" for name in checked_secrets(self.secrets)}
        require_code_permission(user, variables)
        return content

    def sealed_secrets(self, environment: Environment | None) -> dict[str, str]:
        """The environment's, with this draft's changes."""
        stored = dict(environment.secrets.values_list("name", "sealed")) if environment else {}
        changes = {name: value and encrypt(value) for name, value in checked_secrets(self.secrets).items()}
        sealed = {name: value for name, value in {**stored, **changes}.items() if value}
        if len(sealed) > MAX_SECRETS:
            raise InvalidInput({"secrets": f"An environment has at most {MAX_SECRETS} secrets."})
        return sealed


@transaction.atomic
def create_environment(draft: Draft, *, user: User, project: Project | None = None) -> Environment:
    environment = Environment.objects.create(
        project=project or draft.project(user), name=checked_name(draft.name), created_by=user
    )
    return revise_environment(audit.note("create", environment), draft, user=user)


@transaction.atomic
def revise_environment(environment: Environment, draft: Draft, *, user: User) -> Environment:
    """Makes a new revision, unless nothing but the name or the secrets has changed."""
    environment.hold()
    environment = Environment.objects.get(pk=environment.pk)
    current = environment.current
    content = draft.content(environment.project_id, user, current)
    if current is None or any(getattr(current, name) != value for name, value in content.items()):
        for dataset in sorted(filter(None, (draft.dataset, draft.eval_dataset)), key=lambda each: each.pk):
            dataset.hold()
        number = current.number + 1 if current else 1
        environment.current = Revision.objects.create(
            environment=environment, number=number, created_by=user, **content
        )
        audit.note("create", environment.current, _changes(current, content) if current else "")
    if draft.secrets:
        secrets = draft.sealed_secrets(environment)
        environment.secrets.all().delete()
        Secret.objects.bulk_create(
            Secret(environment=environment, name=name, sealed=sealed) for name, sealed in secrets.items()
        )
    if (name := checked_name(draft.name)) != environment.name:
        before, environment.name = environment.name, name
        audit.note("change", environment, audit.changes({"name": before}, {"name": name}))
    if draft.secrets:
        audit.note("change", environment, f"Secrets: {', '.join(draft.secrets)}.")
    environment.save(update_fields=["name", "current"])
    return environment


def _changes(before: Revision, after: dict[str, Any]) -> str:
    names = [name for name in ("dataset", "eval_dataset") if getattr(before, name) != after[name]]
    return f"Changed: {', '.join([*names, *audit.changed_settings(before.spec, after['spec'])])}."


def draft_of(environment: Environment) -> Draft:
    revision = environment.revision
    return Draft(
        name=environment.name,
        dataset=revision.dataset,
        eval_dataset=revision.eval_dataset,
        spec=revision.spec,
    )


@transaction.atomic
def start_connection_test(
    draft: Draft, *, environment: Environment | None, user: User, project: Project | None = None
) -> ConnectionTest:
    """Tries a draft without saving it. `environment` lends its stored secrets."""
    project = environment.project if environment else project or draft.project(user)
    return queue_job(
        ConnectionTest,
        user,
        project=project,
        name=checked_name(draft.name.strip() or "Unsaved environment"),
        environment=environment,
        **draft.content(project.pk, user, environment.current if environment else None),
        sealed_secrets=draft.sealed_secrets(environment),
    )
