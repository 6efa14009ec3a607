import asyncio
import json
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

import coppice as client
from tests.support.records import add_group, make_dataset
from tests.support.waiting import wait_until
from tests.webapp.automation.test_remote_commands import coppice  # noqa: F401
from tests.webapp.housekeeping.conftest import add_checkpoint, finished_run, holdings, last_path
from webapp.environments.models import Dataset
from webapp.housekeeping import deleting, purging
from webapp.housekeeping.kinds import kind_of, relabel_all
from webapp.housekeeping.storage import _rollout_counts
from webapp.projects.models import AuditEntry
from webapp.runs.models import Evaluation, Export, Run

LABELS = {"name": "<b>new</b>", "tags": ["paper", "a b"], "notes": " Why:\nbecause", "archived": True}


def test_every_kind_is_labelled_and_found_by_tag(api, browser, routing):
    run, other = finished_run(routing), finished_run(routing)
    checkpoint = run.checkpoints.latest("step")
    for record in (run, routing, routing.revision.dataset, checkpoint, checkpoint.exports.get()):
        listed = f"{kind_of(record)}s/"
        path = f"{listed}{record.pk}/"
        answers = api.patch(path, LABELS).json(), api.get(path).json()
        assert [{name: each[name] for name in LABELS} for each in answers] == [LABELS, LABELS]
        listed = f"runs/{run.pk}/{listed}" if record == checkpoint else listed
        for query in ({"tag": "paper"}, {"tag": ["paper", "a b"]}, {"archived": "true"}):
            assert [each["id"] for each in api.results(listed, **query)] == [record.pk]
        assert api.results(listed, tag="paper,other") == []
        for bad in (
            {"tags": "paper"},
            {"tags": ["a,b"]},
            {"tags": [""]},
            {"tags": ["x" * 65]},
            {"notes": None},
        ):
            assert list(api.patch(path, bad).json()) == list(bad), (path, bad)
    assert routing.revisions.count() == 1 and api.patch(f"runs/{run.pk}/", {"name": " "}).status_code == 400
    assert (
        "Tags: from none to 'paper, a b'" in AuditEntry.objects.get(action="change", record_type="run").detail
    )

    def shown(query):
        return [each.pk for each in browser.get(f"/{query}").context["page"]]

    assert (shown(""), shown("?archived=only"), shown("?archived=all&tag=paper")) == (
        [other.pk],
        [run.pk],
        [run.pk],
    )
    both = {"runs": [run.pk, other.pk]}
    assert api.post("records/edit/", both | {"add_tags": [str(n) for n in range(31)]}).status_code == 400
    assert api.post("records/edit/", both | {"add_tags": ["x"], "remove_tags": ["a b"]}).status_code == 204
    assert list(Run.objects.order_by("pk").values_list("tags", flat=True)) == [["paper", "x"], ["x"]]


def locked_by(act):
    """The table and the id of each row, in the order in which they are first locked."""
    with CaptureQueriesContext(connection) as queries:
        act()
    rows = []
    with connection.cursor() as cursor:
        for sql in (each["sql"] for each in queries if re.search("FOR (NO KEY )?UPDATE", each["sql"])):
            cursor.execute(sql)
            rows += [(re.search(r'FROM "(\w+)"', sql)[1], pk) for (pk,) in cursor.fetchall()]
    return list(dict.fromkeys(rows))


def test_a_bulk_edit_locks_rows_in_the_order_of_a_deletion(routing, owner):
    older, newer = finished_run(routing), finished_run(routing)
    training, held_out = make_dataset(owner, 1), make_dataset(owner, 1)
    Dataset.objects.filter(pk=training.pk).update(held_out=held_out)
    going = [
        held_out,
        routing,
        newer.checkpoints.first(),
        add_checkpoint(older, 3),
        Export.objects.latest("pk"),
    ]
    edited = locked_by(lambda: relabel_all([*going, training], archived=True))
    assert len(edited) == 6
    assert [row for row in locked_by(deleting.Plan(going).lock) if row in edited] == edited


def test_rollouts_are_counted_again_only_if_their_run_has_moved(routing, django_assert_num_queries):
    run = finished_run(routing)
    assert _rollout_counts() == {run.pk: 4}
    with django_assert_num_queries(1):
        assert _rollout_counts() == {run.pk: 4}
    for count, state in ((6, {"attempt": 2}), (8, {"status": "running"}), (10, {})):
        add_group(run, status="dropped")
        Run.objects.update(name="moved", **state)
        assert _rollout_counts() == {run.pk: count}


def test_the_form_loses_neither_what_was_typed_nor_a_newer_save(api, browser, run):
    path = f"/records/edit/?run={run.pk}&next=//elsewhere.invalid/"
    typed = {
        "version": browser.get(path).context["edit"].version,
        "name": run.name,
        "tags": "",
        "notes": "a\r\nb",
    }
    assert "a\r\nb</textarea>" in browser.post(path, typed | {"tags": "x" * 65}).text
    api.patch(f"runs/{run.pk}/", {"name": "newer"})
    clash = browser.post(path, typed)
    assert clash.status_code == 409 and Run.objects.get().notes == ""
    again = clash.context["typed"] | {"version": clash.context["edit"].version}
    assert browser.post(path, again).url == f"/runs/{run.pk}/"
    assert Run.objects.values_list("name", "notes").get() == ("newer", "a\nb")


def test_storage_is_measured_and_freed(api, browser, routing):
    run, paused = finished_run(routing), finished_run(routing)
    for step in (3, 4, 5):
        add_checkpoint(run, step)
    Evaluation.objects.create(run=run, attempt=1, step=3, tasks=1, reward_mean=1)
    Run.objects.filter(pk=run.pk).update(step=5)
    Run.objects.filter(pk=paused.pk).update(status="paused")
    finished_run(routing, model=str(run.checkpoints.get(step=1).path))

    def on_disk():
        return sum(each.stat().st_size for each in holdings()[1] if "rescores" not in each.parts)

    def measured():
        parts = api.get("storage/").json()["parts"]
        return sum(parts[name] for name in ("weights", "optimizer_state", "exports", "logs"))

    assert measured() == (before := on_disk())
    assert "no longer be resumed" in browser.get(f"/storage/free/?run={run.pk}").text
    asked = {"runs": [run.pk, paused.pk], "optimizer_state": True, "old_checkpoints": True, "exports": True}
    foretold = api.post("storage/free/", asked | {"dry_run": True}).json()
    assert on_disk() == before and api.post("storage/free/", asked).json() == foretold
    assert [[each["id"] for each in foretold[name]] for name in ("unresumable", "skipped")] == [
        [run.pk],
        [paused.pk],
    ]
    purging.purge()
    assert measured() == on_disk() == before - foretold["size_bytes"]
    # Forked, exported, best and last.
    assert sorted(run.checkpoints.values_list("step", flat=True)) == [1, 2, 3, 5]
    Run.objects.filter(pk=run.pk).update(status="failed")
    assert "optimizer state was deleted" in api.post(f"runs/{run.pk}/resume/").json()["detail"]
    assert api.post(f"runs/{paused.pk}/resume/").status_code == 200


def test_the_commands_and_the_client(coppice, server, bearer, routing):  # noqa: F811
    before, parent = holdings(), finished_run(routing, "parent")
    fork = finished_run(routing, "fork", model=last_path(parent))
    coppice("edit", "run", parent.pk, fork.pk, "--tag", "junk", "--archive")
    assert coppice("list", "--json") == "[]\n" and "junk" in coppice("list", "--archived", "--tag", "junk")
    assert "Step" in coppice("list", "checkpoints", "--run", fork.pk) and "optimizer state" in coppice(
        "storage"
    )
    assert "'fork' is a fork" in coppice("delete", "run", parent.pk, "--yes", code=1)
    assert "give --yes" in coppice("delete", "run", fork.pk, code=1)
    assert "no longer be resumed" in coppice("free", fork.pk, "--optimizer-state", "--yes")
    address = f"http://{server}", bearer["Authorization"].split()[1]

    async def rename():
        async with client.AsyncClient(*address) as remote:
            found = await remote.run(fork.pk)
            await found.edit(name="renamed", remove_tags=["junk"])
            return found.name, found.record["tags"], (await found.delete(dry_run=True))["counts"]["exports"]

    assert asyncio.run(rename()) == ("renamed", [], 1)
    with client.Client(*address) as remote:
        with pytest.raises(client.CoppiceError, match="is no dataset"):
            remote.delete("dataset", remote.run(fork.pk))
        with pytest.raises(client.CoppiceError, match="no filter named 'stauts', 'étiquette'"):
            remote.runs(stauts="failed", tag="junk", étiquette="junk")
        with pytest.raises(client.CoppiceError, match="no filter named 'rnu'"):
            remote.results("exports/", rnu=fork.pk)
        assert remote.delete("run", remote.runs(tag="none"))["records"] == []
        assert remote.delete("export", remote.results("exports/", run=fork.pk))["size_bytes"] == 50
    assert Export.objects.count() == 1
    gone = json.loads(coppice("delete", "run", parent.pk, "--with-dependants", "--yes", "--json"))
    assert gone["counts"]["runs"] == 2

    def is_freed():
        purging.start()  # As the sweeper does.
        return not purging._purging.locked() and holdings() == before

    wait_until(is_freed, 30, "the purge has not ended")
