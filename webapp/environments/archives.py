"""Uploaded files of environments. They are in Postgres, so that a worker needs no shared folder."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from django.db import transaction

from rollouts.environment_files import archives_of
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.sandbox.archives import Entry, digest_of, read_archive
from webapp.accounts.models import Project, User
from webapp.environments.models import ArchivePart, FileArchive, Revision
from webapp.projects import audit
from webapp.projects.code import require_code_permission
from webapp.projects.services import usual_project

PART_BYTES = 4 * 2**20
SHOWN_FILES = 200
READERS = {
    "files_archive": "Files",
    "provider.files_archive": "The agent's files",
    "provider.verify.files_archive": "The verifier's files",
}


def store_archive(*, file: IO[bytes], user: User, project: Project | None = None) -> tuple[FileArchive, bool]:
    """Also says whether it is new. The same files, however they were packed, are stored once in a project."""
    require_code_permission(user, {"file": "Uploading an environment's files"})
    project, entries = project or usual_project(user), read_archive(file)
    listing = [{"name": name, "size": entry.info.file_size} for name, entry in sorted(entries.items())]
    details = {"files": listing, "size": file.seek(0, 2), "created_by": user}
    digest = digest_of(entries)
    with transaction.atomic():
        archive, is_new = FileArchive.objects.get_or_create(project=project, digest=digest, defaults=details)
        if is_new:
            file.seek(0)
            for index, content in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
                ArchivePart.objects.create(archive=archive, index=index, content=content)
            audit.note("create", archive)
    return archive, is_new


def check_archives(spec: Mapping[str, Any], project_id: int) -> None:
    """None of them is freed with a deleted environment until the caller's transaction ends."""
    for field, digest in sorted(archives_of(spec).items(), key=lambda each: each[1]):
        with transaction.atomic():
            found = FileArchive.objects.filter(project=project_id, digest=digest).select_for_update(
                no_key=True
            )
            is_stored = found.exists()
        if not is_stored:
            problem = "The environment's project has no files with this hash. Upload them to that project."
            raise InvalidInput({field: problem})


def parts_of(archive: FileArchive) -> Iterator[bytes]:
    """A query for each, so that no more than one is held."""
    for pk in list(archive.parts.order_by("index").values_list("pk", flat=True)):
        yield bytes(ArchivePart.objects.get(pk=pk).content)


def fetch_archive(project_id: int, digest: str) -> dict[str, Entry]:
    """Into a file without a name, which no agent can find and no killed job leaves behind."""
    archive = FileArchive.objects.defer("files").get(project=project_id, digest=digest)
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as its entries)
        file.writelines(parts_of(archive))
        file.flush()
    except OSError as error:
        raise CoppiceError(f"The environment's files cannot be written on this worker: {error}.") from None
    try:
        return read_archive(file)
    except InvalidInput as error:
        raise CoppiceError(f"The stored files {digest} are damaged. {error.problems['file']}") from None


@dataclass(frozen=True)
class Listing:
    title: str
    archive: FileArchive

    @property
    def shown(self) -> list[dict[str, Any]]:
        """Those nearest the top, if there are many."""
        nearest = sorted(self.archive.files, key=lambda file: file["name"].count("/"))[:SHOWN_FILES]
        return sorted(nearest, key=lambda file: file["name"])

    @property
    def unshown(self) -> int:
        return max(0, len(self.archive.files) - SHOWN_FILES)

    @property
    def unpacked_size(self) -> int:
        return sum(file["size"] for file in self.archive.files)


def listings_of(revision: Revision) -> list[Listing]:
    stored = FileArchive.objects.filter(project=revision.environment.project_id)
    return [
        Listing(READERS[field], stored.get(digest=each)) for field, each in archives_of(revision.spec).items()
    ]
