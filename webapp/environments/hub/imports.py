"""Starts hub imports, for pages and the API alike."""

import re

from django.db import transaction

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project, User
from webapp.environments.models import HubImport
from webapp.errors import MAX_NAME_LENGTH, checked_name
from webapp.projects.services import usual_project
from webapp.workers.scheduler import queue_job

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
HUB_ADDRESS = re.compile(r"^(https://(huggingface|hf)\.co|hf:/)/datasets/")


@transaction.atomic
def start_hub_import(
    *,
    repository: str,
    config: str = "",
    split: str = "",
    revision: str = "",
    max_rows: int | None = None,
    name: str = "",
    project: Project | None = None,
    user: User,
) -> HubImport:
    repository = HUB_ADDRESS.sub("", repository.strip()).removesuffix("/")
    if not HUB_NAME.fullmatch(repository) or ".." in repository:
        raise InvalidInput({"repository": "Give a dataset's name on the hub, such as openai/gsm8k."})
    if ".." in revision or revision == ".":
        raise InvalidInput({"revision": "Give a branch, a tag or a commit."})
    return queue_job(
        HubImport,
        user,
        project=project or usual_project(user),
        name=checked_name(name.strip() or default_import_name(repository, config, split)),
        repository=repository,
        config=config,
        split=split,
        revision=revision,
        max_rows=max_rows,
    )


def default_import_name(repository: str, config: str, split: str) -> str:
    return " ".join(filter(None, [repository.rpartition("/")[2], config, split]))[:MAX_NAME_LENGTH]
