import itertools
import random
import shutil

import pytest
from django.db.models import PROTECT
from django.db.models.deletion import get_candidate_relations_to_delete

from tests.support.archives import zipped
from tests.support.records import make_dataset, make_environment
from tests.support.waiting import wait_until
from tests.webapp.admin.test_admin import add_one_of_everything
from tests.webapp.housekeeping.conftest import crawl, end_jobs, finished_run, holdings, last_path, put
from tests.webapp.projects.conftest import person
from webapp.accounts.models import Project
from webapp.bench.models import Trial
from webapp.environments.archives import store_archive
from webapp.environments.models import Dataset, Environment, FileArchive, Revision
from webapp.environments.services import keep_discovered
from webapp.housekeeping import deleting, purging
from webapp.housekeeping.kinds import KINDS, kind_of
from webapp.projects.models import AuditEntry
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Export, Run
from webapp.runs.services import launch_evaluation
from webapp.serving.models import Endpoint


def delete(api, record):
    return api.delete(f"{kind_of(record)}s/{record.pk}/")


def test_a_refusal_names_each_kind_of_dependant_and_takes_nothing(api, routing, owner):
    parent = finished_run(routing, "parent")
    last = parent.checkpoints.latest("step")
    fork = finished_run(routing, "child", model=last_path(parent), lora={"rank": 2})
    finished_run(routing, "pupil", loss={"name": "distill", "teacher": last_path(parent)})
    mix = [MixEntry(make_environment(owner)), MixEntry(routing)]
    launch_evaluation(name="exam", mix=mix, config={}, user=owner, checkpoint=last)
    Endpoint.objects.create(checkpoint=last, status="running")
    before = holdings()
    needing = [
        "'child' is a LoRA fork",
        "'pupil' has step 2",
        "as its teacher",
        "'exam' evaluates",
        "Endpoint",
    ]
    for record, words in {
        parent: needing,
        last: needing,
        routing: ["'parent' plays", "'exam' plays"],
        routing.revision.dataset: ["'routing' has dataset", "'child' has dataset"],
        Run.objects.get(name="exam"): ["is queued. Stop it first"],
        parent.project: ["The default project stays"],
    }.items():
        answer = delete(api, record)
        assert answer.status_code == 409 and [w for w in words if w not in answer.json()["detail"]] == []
    purging.purge()
    assert holdings() == before

    end_jobs()
    asked = {"runs": [parent.pk], "with_dependants": True}
    plan = api.post("records/delete/", asked | {"dry_run": True}).json()
    assert {each["name"] for each in plan["records"]} == {"parent", "child", "pupil", "exam"}
    assert (plan["counts"]["rollouts"], plan["size_bytes"], plan["obstacles"]) == (12, 3 * 650, [])
    assert api.post("records/delete/", {"runs": [fork.pk, 10**12]}).status_code == 404
    assert Run.objects.count() == 4
    assert api.post("records/delete/", asked).json() == plan and not Run.objects.exists()
    assert AuditEntry.objects.filter(action="delete", record_type="run").count() == 4


def test_every_key_that_protects_is_one_that_deleting_knows():
    """A new one needs a line in `graph.dependants`, or what it protects is hidden and never freed."""
    found = {
        (key.related_model.__name__, model.__name__)
        for model in (Run, Checkpoint, Export, Environment, Revision, Dataset)
        for key in get_candidate_relations_to_delete(model._meta)
        if key.on_delete is PROTECT
    }
    assert found == {
        *itertools.product(("Run", "Fork"), ["Checkpoint"]),
        *itertools.product(("RunEnvironment", "Rescore"), ["Revision"]),
        *itertools.product(("RunEnvironment", "Revision", "Trial", "ConnectionTest"), ["Dataset"]),
    }


def test_a_deleted_run_is_hidden_at_once_and_freed_despite_crashes(api, browser, routing, monkeypatch):
    kept, before = finished_run(routing), holdings()
    run = finished_run(routing, model=last_path(kept))
    tasks = keep_discovered(name="asked", rows=[{"a": 1}], project=run.project, user=None)
    run.environments.update(eval_dataset=tasks)
    trial = {"environment": routing, "dataset": run.first.dataset, "spec": {}, "probe": False}
    put(Trial.objects.create(**trial, groups=[run.groups.first().pk], status="failed").folder / "log")
    put(run.folder / "scratch/read-only/file")
    (run.folder / "scratch/read-only").chmod(0o500)
    (run.folder / "link").symlink_to(kept.folder)
    export, rollout = Export.objects.latest("pk"), run.rollouts.first()
    paths = [
        f"runs/{run.pk}/",
        f"rollouts/{rollout.pk}/",
        f"exports/{export.pk}/download/",
        f"datasets/{tasks.pk}/",
    ]
    paths += [f"checkpoints/{export.checkpoint_id}/", f"rescores/{run.rescores.get().pk}/"]

    assert delete(api, run).status_code == 204
    assert {api.get(path).status_code for path in paths} == {404}
    assert {each["run"] for each in api.results("rollouts/")} == {kept.pk}
    assert api.get("storage/").json()["being_freed"] == 2
    crawl(browser, ["/", "/storage/", f"/runs/{kept.pk}/"])

    batch, crashes = purging._batch, 0

    def dies_after_one():
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise KeyboardInterrupt
        return batch()

    monkeypatch.setattr(purging, "_batch", dies_after_one)
    monkeypatch.setattr(purging, "ROWS_PER_BATCH", 3)
    for crashes in range(100):  # noqa: B007
        allowed = 1
        try:
            purging.purge()
            break
        except KeyboardInterrupt:
            assert api.get(paths[1]).status_code == 404
    assert crashes > 15 and holdings() == before


def test_files_that_cannot_be_removed_keep_their_record_for_another_try(api, routing, monkeypatch, settings):
    before = holdings()
    stuck, other = finished_run(routing), finished_run(routing)
    api.post("records/delete/", {"runs": [stuck.pk, other.pk]})
    rmtree = shutil.rmtree

    def refuses(folder, ignore_errors=False):
        if folder != stuck.folder:
            rmtree(folder, ignore_errors=ignore_errors)
        elif not ignore_errors:
            raise PermissionError(folder)

    with monkeypatch.context() as patched:
        patched.setattr(shutil, "rmtree", refuses)
        purging.purge()
    assert list(Run._base_manager.all()) == [stuck]
    # A worker's own copies of what another process has purged go too. A run that is unknown is left alone.
    for stray in ("reward-trials/999999/log", "interpreters/999999/python", "runs/999999/weights"):
        put(settings.COPPICE_HOME / stray)
    purging.purge()
    purging.start()
    wait_until(lambda: not purging._purging.locked(), 30, "the purge has not ended")
    assert holdings() == (before[0], [settings.COPPICE_HOME / "runs/999999/weights"])


def test_the_last_checkpoint_and_exports(api, routing):
    run = finished_run(routing)
    first, last = run.checkpoints.order_by("step")
    Run.objects.update(status="paused")
    assert "would resume from step 2" in delete(api, last).json()["detail"]
    Run.objects.update(status="failed")
    running = Export.objects.create(checkpoint=last, format="merged", status="running")
    assert delete(api, running).status_code == delete(api, last).status_code == 409
    Export.objects.filter(pk=running.pk).update(status="queued")
    assert delete(api, running).status_code == delete(api, last).status_code == 204
    assert "last checkpoint, of step 2, was deleted" in api.post(f"runs/{run.pk}/resume/").json()["detail"]
    assert api.results(f"runs/{run.pk}/events/")[-1]["ids"] == [last.pk]
    purging.purge()
    assert first.path.exists() and not last.path.exists() and not list(run.folder.glob("exports/*"))


def test_files_of_environments_go_with_the_last_that_names_them(api, definition, owner):
    digest = store_archive(file=zipped({"a.txt": "private"}), user=owner)[0].digest
    for left, each in enumerate(
        [api.create("environments/", **definition, files_archive=digest) for _ in "ab"]
    ):
        assert api.delete(f"environments/{each['id']}/").status_code == 204
        purging.purge()
        assert FileArchive.objects.count() == 1 - left


def test_a_project_goes_whole_and_only_its_owner_deletes_it(api, browser, owner):
    before = holdings()
    add_one_of_everything(owner)
    Project.objects.update(name="old")
    project = Project.objects.get()
    for record in (Run.objects.get(), *Trial.objects.all()):
        put(record.folder / "attempt-1.log")
    member, viewer = (person(role, {project: role}) for role in ("member", "viewer"))
    page, lead = f"/records/delete/?project={project.pk}", person("lead", {project: "owner"})
    assert delete(member.api, project).status_code == member.page.post(page).status_code == 403
    assert viewer.api.post("records/delete/", {"runs": [Run.objects.get().pk]}).status_code == 403
    assert "is running. Stop it first" in delete(lead.api, project).json()["detail"]
    end_jobs()
    assert lead.page.post(page, {"confirmation": "new"}).status_code == 400
    assert lead.page.post(page, {"confirmation": "old"}).url == "/projects/"
    assert not any(
        api.results(f"{kind}/") for kind in ("runs", "rollouts", "sweeps", "hub-imports", "endpoints")
    )
    assert api.post("projects/", {"name": "old"}).status_code == 201
    purging.purge()
    counts, files = holdings()
    changed = {label for label, count in counts.items() if count != before[0][label]}
    assert changed == {
        *("accounts.Project", "projects.Membership", "automation.Webhook", "automation.Delivery"),
        *("accounts.User", "accounts.ApiToken", "accounts.SignInLink", "accounts.FailedSignIn"),
        *("workers.Worker", "workers.Home"),
    }
    assert {each.parent.name for each in files} <= {"secrets"}
    assert not Project._base_manager.filter(pk=project.pk).exists()
    assert AuditEntry.objects.filter(action="delete", record_name="old", username="lead").exists()


def test_a_dependant_in_another_project_is_not_named(routing, owner):
    parent = finished_run(routing)
    pupil = finished_run(routing, "hush", loss={"name": "distill", "teacher": last_path(parent)})
    Run.objects.filter(pk=pupil.pk).update(project=Project.objects.create(name="elsewhere"))
    member = person("member", {parent.project: "member"})
    answer = member.api.post("records/delete/", {"runs": [parent.pk], "with_dependants": True})
    assert answer.status_code == 409 and "Another project's run" in answer.text and "hush" not in answer.text


@pytest.mark.full
def test_fifty_runs_leave_nothing_behind(api, routing):
    chance, before, runs = random.Random(0), holdings(), []
    for _ in range(50):
        is_fork = runs and chance.random() < 0.6
        runs.append(finished_run(routing, **{"model": last_path(chance.choice(runs))} if is_fork else {}))
    assert len(holdings()[1]) == 50 * 7
    assert api.post("records/delete/", {"runs": [each.pk for each in runs]}).status_code == 200
    purging.purge()
    assert holdings() == before


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2))
def test_any_order_leaves_pages_working_and_checkpoints_loadable(api, browser, owner, tiny_model, seed):
    from rollouts.modeling.loading import load_module
    from tests.support.checkpoints import gap, logprobs, save_checkpoint

    chance, kept, before = random.Random(seed), make_dataset(owner), holdings()
    environments, expected = [make_environment(owner) for _ in range(2)], {}
    for number in range(4):  # Each after the first is an adapter, which loads only while all below it do.
        base = chance.choice(list(expected)).path if number else tiny_model
        teacher = (
            {"loss": {"name": "distill", "teacher": str(chance.choice(list(expected)).path)}}
            if number == 3
            else {}
        )
        run = finished_run(chance.choice(environments), model=str(base), **teacher)
        for each in run.checkpoints.all():
            shutil.rmtree(each.path)
            lora = {"r": 2, "target_modules": ["q_proj"]} if number else None
            module = load_module(base, "base")
            module = module.merge_and_unload() if hasattr(module, "merge_and_unload") else module
            save_checkpoint(each.path, module.requires_grad_(), base, lora=lora)
            expected[each] = logprobs(load_module(each.path, "saved"))

    kinds, refusals = [model for model in KINDS.values() if model is not Project], 0
    while left := [each for model in kinds for each in model.objects.order_by("pk") if each != kept]:
        status = delete(api, chance.choice(left)).status_code
        assert status in (204, 409)
        if status == 409:
            refusals += 1
            continue
        if chance.random() < 0.6:
            purging.purge()
        pages = [
            f"/{kind_of(each)}s/{each.pk}/" for model in (Run, Environment) for each in model.objects.all()
        ]
        pages += [
            f"/runs/{run.pk}/{tab}/" for run in Run.objects.all() for tab in ("checkpoints", "rollouts")
        ]
        crawl(browser, ["/", "/storage/", "/datasets/", *pages])
        for each in Checkpoint.objects.all():
            assert gap(logprobs(load_module(each.path, "left")), expected[each]) == 0
    purging.purge()
    assert refusals and holdings() == before


def test_a_deleted_checkpoint_is_not_launched_from_by_its_path(api, routing, monkeypatch):
    def refusal(route="runs/", **config):
        answer = api.post(
            route, {"name": "late", "environment": routing.pk, "config": {"model": "m", **config}}
        )
        assert answer.status_code == 400 and "has been deleted" in answer.text
        return list(answer.json())

    run = finished_run(routing)
    first, last = run.checkpoints.order_by("step")
    assert delete(api, first).status_code == 204 and first.path.exists()
    assert (
        refusal(model=f"{first.path}/") == refusal("preflights/", model=str(first.path)) == ["config.model"]
    )
    assert refusal(loss={"name": "distill", "teacher": str(first.path)}) == ["config.loss.teacher"]
    # Its run is deleted after the launch has checked its settings.
    monkeypatch.setattr("webapp.runs.services.check_placeable", lambda _: deleting.delete([run]))
    assert refusal(model=str(last.path)) == ["config.model"]
