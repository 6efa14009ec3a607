"""Pushes an export to a model repository on the Hugging Face hub, with this machine's token."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars

from rollouts.errors import CoppiceError
from trainer.jobs.export.base_files import TEXT_FILES

ANSWER_SECONDS = 60
REPLACED = [*TEXT_FILES, "*.safetensors", "*.safetensors.index.json", "pytorch_model*", "config.json"]
REPLACED += ["adapter_config.json", "Modelfile"]
"""Files of an earlier model, which a reader might take in place of ours."""


def open_repository(repository: str, *, private: bool) -> None:
    """Makes it if need be. The visibility of one that exists is never changed."""
    if not get_token():
        raise CoppiceError("A push to the hub needs HF_TOKEN on the worker, with the right to write.")
    with _asking(repository) as hub:
        hub.create_repo(repository, private=private, exist_ok=True)
        hub.auth_check(repository, write=True)
        is_private = hub.model_info(repository, timeout=ANSWER_SECONDS).private
    if is_private != private:
        found = "private" if is_private else "public"
        raise CoppiceError(
            f"The repository {repository} exists and is {found}, so nothing was pushed. Ask for a {found} push, "
            "or name another."
        )


def push_folder(folder: Path, repository: str, message: str) -> str:
    """In one commit, whose address it returns."""
    disable_progress_bars()
    files = {file.name: file for file in sorted(folder.iterdir())}
    with _asking(repository) as hub:
        there = (each.rfilename for each in hub.model_info(repository, timeout=ANSWER_SECONDS).siblings or ())
        stale = [
            CommitOperationDelete(name)
            for name in there
            if "/" not in name and name not in files and any(fnmatch(name, each) for each in REPLACED)
        ]
        added = [CommitOperationAdd(name, file) for name, file in files.items()]
        commit = hub.create_commit(repository, [*stale, *added], commit_message=message)
    return f"{hub.endpoint}/{repository}/tree/{commit.oid}"


@contextmanager
def _asking(repository: str) -> Iterator[HfApi]:
    try:
        yield HfApi(token=get_token())
    except (
        Exception
    ) as error:  # The hub's client passes on its transport's errors, which share no base class.
        is_refusal = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        cause = "the worker's HF_TOKEN may not write there" if is_refusal else "the hub did not take it"
        raise CoppiceError(f"The export was not pushed to {repository}: {cause}.\n\n{error}") from None
