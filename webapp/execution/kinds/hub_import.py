"""What a hub import's subprocess does."""

import functools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.db import transaction
from huggingface_hub import HfApi
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rollouts.errors import CoppiceError, InvalidInput, TooLarge
from rollouts.images.references import images_in
from rollouts.types import Row
from webapp.environments.hub import layout
from webapp.environments.hub.files import read_file
from webapp.environments.models import Dataset, HubImport
from webapp.environments.services import saved_with_rows
from webapp.execution.secrets import Secrets
from webapp.jobs.lease import Lease
from webapp.tables import MAX_BYTES, MAX_ROWS, Table
from webapp.tables.images import IMAGE_NAME, ImageFiles, find_images

CONVERTED = "refs/convert/parquet"
ANSWER_SECONDS = 30
MAX_DOWNLOAD_BYTES = 2**30
TAKE_FEWER = "Set a row limit to take only its first rows."


@dataclass(frozen=True)
class Listing:
    commit: str
    sizes: dict[str, int]
    configs: layout.Configs


def perform(lease: Lease[HubImport], secrets: Secrets) -> bool:
    job = HubImport.objects.get(pk=lease.job_id)
    disable_progress_bars()
    lease.update(phase="Listing its files")
    listing = _listing(job)
    config = layout.choose("config", listing.configs, job.config, layout.DEFAULT_CONFIG)
    splits = listing.configs[config]
    split = layout.choose("split", splits, job.split, layout.DEFAULT_SPLIT)
    table = _read(job, listing, splits[split], lease)
    lease.update(phase=f"Storing {len(table.rows):,} rows")
    cut = f", first {job.max_rows:,} rows" if len(table.rows) == job.max_rows else ""
    origin = (
        f"Hugging Face {job.repository}, config {config}, split {split}, commit {listing.commit[:12]}{cut}"
    )
    dataset = Dataset(
        project_id=job.project_id,
        name=job.name,
        created_by=job.created_by,
        columns=table.columns,
        origin=origin,
    )
    with transaction.atomic():  # The job's row is locked last, or its lease could not be renewed meanwhile.
        saved_with_rows(dataset, table.rows)
        with lease.writing() as held:
            if held.dataset_id:  # An earlier attempt stored it, and its worker then shut down.
                transaction.set_rollback(True)
            else:
                held.change(dataset=dataset, commit=listing.commit)
    return True


def _listing(job: HubImport) -> Listing:
    info = _info(job.repository, job.revision or None)
    if info is None:
        raise CoppiceError(f"Dataset '{job.repository}' has no revision '{job.revision or 'main'}'.")
    sizes = _sizes(info)
    # What a loading script would make of the files beside it cannot be known without running it.
    has_script = f"{job.repository.rpartition('/')[2]}.py" in sizes
    declared = info.card_data.get("configs") if info.card_data else None
    if (declared or not has_script) and (configs := layout.configs_of(sizes, declared)):
        return Listing(info.sha, sizes, configs)
    # The hub's copy is of the main branch only.
    copy = _info(job.repository, CONVERTED) if job.revision in ("", "main", CONVERTED) else None
    if copy and (configs := layout.converted_configs(_sizes(copy))):
        return Listing(copy.sha, _sizes(copy), configs)
    cause = "needs its loading script, which is never run" if has_script else "has no table files"
    raise CoppiceError(
        f"Dataset '{job.repository}' {cause}, and the hub has no Parquet copy of this revision. "
        "Save it as CSV, JSONL or Parquet, and upload that."
    )


def _info(repository: str, revision: str | None) -> Any:
    """None if there is no such revision."""
    try:
        return HfApi().dataset_info(
            repository, revision=revision, files_metadata=True, timeout=ANSWER_SECONDS
        )
    except RevisionNotFoundError:
        return None
    except Exception as error:  # Its HTTP client's errors come through as they are.
        raise _hub_error(repository, error) from None


def _sizes(info: Any) -> dict[str, int]:
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _hub_error(repository: str, error: Exception) -> CoppiceError:
    if isinstance(error, GatedRepoError):
        cause = (
            f"Dataset '{repository}' is gated. Accept its terms on the hub, and set HF_TOKEN on the worker."
        )
    elif isinstance(error, RepositoryNotFoundError):
        cause = f"The hub has no dataset '{repository}'. If it is private, set HF_TOKEN on the worker."
    else:
        cause = f"The Hugging Face hub did not provide dataset '{repository}'."
    return CoppiceError(f"{cause}\n\n{error}")


def _read(job: HubImport, listing: Listing, files: list[str], lease: Lease[HubImport]) -> Table:
    if not job.max_rows and (size := sum(listing.sizes[file] for file in files)) > MAX_BYTES:
        raise CoppiceError(
            f"The split has {size >> 20:,} MiB, and the limit is {MAX_BYTES >> 20}. {TAKE_FEWER}"
        )
    rows: list[Row] = []
    columns: dict[str, None] = {}
    images: dict[str, int] = {}
    size = 0
    for number, file in enumerate(files, 1):
        lease.update(phase=f"Downloading file {number} of {len(files)}")
        table = _download(job, listing, file, job.max_rows and job.max_rows - len(rows))
        rows += table.rows
        columns |= dict.fromkeys(table.columns)
        size += sum(len(json.dumps(row, ensure_ascii=False)) for row in table.rows) if len(files) > 1 else 0
        images |= {image.sha256: len(image.data) for image in images_in(table.rows)}
        if sum(images.values()) > MAX_DOWNLOAD_BYTES:
            raise CoppiceError(
                f"The split has more than the limit of {MAX_DOWNLOAD_BYTES >> 20:,} MiB of images. {TAKE_FEWER}"
            )
        if len(rows) > MAX_ROWS or size > MAX_BYTES:
            limits = f"{MAX_ROWS:,} rows or {MAX_BYTES >> 20} MiB"
            raise CoppiceError(f"The split has more than the limit of {limits}. {TAKE_FEWER}")
        if len(rows) == job.max_rows:
            break
    return Table(list(columns), rows)


def _download(job: HubImport, listing: Listing, file: str, max_rows: int | None) -> Table:
    job.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=job.folder) as cache:  # The rows are kept, so the files need not be.
        room = MAX_DOWNLOAD_BYTES

        def fetched(name: str) -> Path:
            nonlocal room
            if (room := room - listing.sizes[name]) < 0:
                what = f"{file} is" if name == file else f"{file} and its images are"
                limit = f"the limit of {MAX_DOWNLOAD_BYTES >> 20:,} MiB for a download"
                raise CoppiceError(f"{what} larger than {limit}.{f' {TAKE_FEWER}' * (name != file)}")
            try:
                return Path(
                    HfApi().hf_hub_download(
                        job.repository, name, repo_type="dataset", revision=listing.commit, cache_dir=cache
                    )
                )
            except Exception as error:
                raise _hub_error(job.repository, error) from None

        try:
            table = read_file(fetched(file), max_rows)
            table = Table(table.columns, table.rows[:max_rows])
            find_images(table, _image_folder(listing, file, lambda name: fetched(name).read_bytes()))
        except InvalidInput as error:
            advice = f" {TAKE_FEWER}" if isinstance(error, TooLarge) and not max_rows else ""
            raise CoppiceError(f"{file}: {' '.join(error.problems.values())}.{advice}") from None
    return table


def _image_folder(listing: Listing, file: str, read: Callable[[str], bytes]) -> ImageFiles | None:
    """A `metadata` file names images of the repository. Only those that a row names are downloaded."""
    folder, _, name = file.rpartition("/")
    images = {each: functools.partial(read, each) for each in listing.sizes if IMAGE_NAME.search(each)}
    return ImageFiles(images, folder) if images and name.startswith("metadata.") else None
