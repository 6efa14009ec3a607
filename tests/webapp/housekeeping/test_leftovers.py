"""What a deletion must neither leave behind nor take by mistake."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.db import connection, transaction

from coppice import CoppiceError
from coppice.housekeeping import ids_of
from tests.support.archives import zipped
from tests.webapp.housekeeping.conftest import finished_run
from webapp.automation.models import Delivery, Webhook
from webapp.automation.webhooks.messages import message_of
from webapp.environments.archives import check_archives, fetch_archive, store_archive
from webapp.environments.models import Environment, FileArchive
from webapp.errors import Conflict
from webapp.housekeeping import purging
from webapp.housekeeping.deleting import delete
from webapp.runs.models import Export, emit
from webapp.serving.services import serve


@pytest.fixture(autouse=True)
def _no_thread(monkeypatch):
    monkeypatch.setattr(purging, "start", lambda: None)


@pytest.fixture
def with_files(api, definition, owner):
    archive = store_archive(file=zipped({"a.txt": "private"}), user=owner)[0]
    created = api.create("environments/", **definition, files_archive=archive.digest)
    return Environment.objects.get(pk=created["id"]), archive


def test_a_crash_never_leaves_half_an_archive_for_an_upload_to_reuse(with_files, monkeypatch):
    (environment, archive), batch = with_files, purging._batch

    def dies_after_one():
        if began.count(True):
            raise KeyboardInterrupt
        began.append(True)
        return batch()

    delete([environment])
    monkeypatch.setattr(purging, "_batch", dies_after_one)
    for _ in range(5):
        began = []
        with suppress(KeyboardInterrupt):
            purging.purge()
        if FileArchive.objects.exists():
            assert list(fetch_archive(archive.project_id, archive.digest)) == ["a.txt"]
    assert not FileArchive.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_files_that_a_new_environment_is_about_to_name_are_held(with_files):
    environment, archive = with_files

    def is_free():
        try:
            with transaction.atomic():
                return FileArchive.objects.select_for_update(skip_locked=True).exists()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as other, transaction.atomic():
        assert other.submit(is_free).result(30)
        check_archives(environment.revision.spec, archive.project_id)
        assert not other.submit(is_free).result(30)


def test_webhooks_logs_lose_what_they_quoted_of_a_deleted_run(routing):
    webhook = Webhook.objects.create(name="chat", url="https://example.com/", events=[])
    runs = [finished_run(routing, name) for name in ("private", "kept")]
    for run in runs:
        emit(run.pk, ("finding", {"title": "A phrase rose"}))
        message_of(run.events.latest("seq"), run).to(webhook, 1).save()
    delete(runs[:1])
    purging.purge()
    assert [each.summary for each in Delivery.objects.all()] == ["kept: A phrase rose"]


def test_a_checkpoint_that_has_just_been_deleted_is_not_served(routing, owner):
    checkpoint = finished_run(routing).checkpoints.earliest("step")
    delete([checkpoint])
    with pytest.raises(Conflict, match="just been removed"):
        serve(checkpoint, user=owner, idle_minutes=None)


def test_the_client_never_takes_one_kinds_id_for_anothers(api, routing):
    run, export = finished_run(routing), Export.objects.get()
    ids = {"run": run.pk, "environment": routing.pk, "dataset": routing.revision.dataset_id}
    ids |= {"checkpoint": export.checkpoint_id, "export": export.pk}
    for kind, pk in ids.items():
        for record in (api.get(f"{kind}s/{pk}/").json(), {"kind": kind, "id": pk}):
            assert ids_of(kind, [record]) == [pk]
            for other in {*ids, "project"} - {kind}:
                with pytest.raises(CoppiceError, match=f"is no {other}"):
                    ids_of(other, [record])
