import json

import pytest

from rollouts.providers.registry import BUILT_IN
from tests.support.records import REWARD
from tests.webapp.projects.conftest import own_records, person
from trainer.config import RunConfig
from webapp.bench.models import Fork
from webapp.environments.code import check_environment
from webapp.environments.models import Environment
from webapp.errors import NeedsCodePermission
from webapp.launching.outline import clone_of
from webapp.runs.models import Checkpoint, Run

PYTHON = {"kind": "python", "code": "def reward(completion):\n    return 1.0"}
JUDGE = {"kind": "judge", "url": "http://judge.invalid/v1", "model": "m", "rubric": "Be fair."}
COMMAND = {"kind": "command", "command": ["python", "agent.py"]}
HUB = {"model": "someone/model"}


@pytest.fixture
def member(project):
    return person("member", {project: "member"})


@pytest.fixture
def coder(project):
    return person("coder", {project: "member"}, writes_code=True)


def refused(response):
    assert response.status_code == 403, response.content
    assert "permission to write code" in response.text
    return list(response.json())


def test_an_environment_with_code_needs_it_by_every_way(member, coder):
    dataset, environment = own_records(member.api)
    for change, field in (
        ({"rewards": [{"kind": "math"}, PYTHON]}, "rewards.1.code"),
        ({"rewards": [JUDGE]}, "rewards.0.url"),
        ({"rewards": [{**JUDGE, "kind": "group_judge"}]}, "rewards.0.url"),
        ({"rewards": [{"kind": "reward_model", "model": "/models/ours"}]}, "rewards.0.kind"),
        ({"provider": COMMAND}, "provider.kind"),
        ({"secrets": {"PYTHONPATH": "/somewhere/else"}}, "secrets.PYTHONPATH"),
    ):
        whole = {"name": "x", "dataset": dataset, "prompt": {"user": "{{ text }}"}, **change}
        assert refused(member.api.post("environments/", whole)) == [field]
        assert refused(member.api.put(f"environments/{environment}/", whole)) == [field]
        assert refused(member.api.patch(f"environments/{environment}/", change)) == [field]
        assert refused(member.api.post("connection-tests/", {"environment": environment, **change})) == [
            field
        ]
        if "rewards" in change:
            assert refused(member.api.post("reward-trials/", {"environment": environment, **change})) == [
                field
            ]
        coder.api.create("environments/", **whole)
    typed = {
        "name": "x",
        "dataset": dataset,
        "prompt.user": "hi",
        "rewards.0.kind": "python",
        "rewards.0.code": PYTHON["code"],
    }
    for page in ("new", "new/test", *(f"{environment}/{each}" for each in ("edit", "bench", "bench/try"))):
        assert "needs the permission to write code" in member.page.post(f"/environments/{page}/", typed).text
    assert Environment.objects.get(pk=environment).revision.number == 1


def test_every_provider_that_runs_or_reaches_anything_needs_it(member):
    kinds = [settings.model_fields["kind"].default for settings in BUILT_IN]
    for kind in {*kinds, "from_a_plugin"} - {"single_turn", "external"}:
        with pytest.raises(NeedsCodePermission, match=kind):
            check_environment({"spec": {"provider": {"kind": kind}, "rewards": []}}, None, member.user)


def test_what_others_wrote_can_be_used_and_kept_but_not_changed(member, coder):
    saved, run = Environment.objects.get().pk, Run.objects.get().pk
    reward = {"kind": "python", "name": "topic", "code": REWARD}
    kept = {
        "prompt": {"user": "Sort: {{ text }}"},
        "rewards": [{"kind": "think_format"}, {**reward, "weight": 2}],
    }
    assert member.api.patch(f"environments/{saved}/", kept).status_code == 200
    member.api.create("runs/", name="x", environment=saved, config=HUB)
    member.api.create("connection-tests/", environment=saved)
    member.api.create("reward-trials/", environment=saved, run=run)
    member.api.create("rescores/", run=run)
    assert refused(member.api.post("reward-trials/", {"environment": saved, "answer": "1"})) == ["answer"]
    changed = {"rewards": [{**reward, "code": f"import os\n{REWARD}"}]}
    assert refused(member.api.patch(f"environments/{saved}/", changed)) == ["rewards.0.code"]

    dataset, agent = own_records(member.api)
    assert refused(
        member.api.patch(
            f"environments/{saved}/", {"dataset": member.api.upload(b"text,label\na,b\n").json()["id"]}
        )
    ) == ["dataset"]
    assert coder.api.patch(f"environments/{agent}/", {"provider": COMMAND}).status_code == 200
    assert member.api.patch(f"environments/{agent}/", {"name": "renamed", "retries": 1}).status_code == 200
    for change, field in (
        ({"provider": {**COMMAND, "command": ["sh"]}}, "provider.command"),
        ({"eval_dataset": dataset}, "eval_dataset"),
        ({"prompt": {"user": "Run {{ text }}"}}, "prompt"),
    ):
        assert refused(member.api.patch(f"environments/{agent}/", change)) == [field]


def test_folders_servers_and_mirrors_need_it(member, coder):
    environment, checkpoint = Environment.objects.get().pk, Checkpoint.objects.get()
    for change, field in (
        *(
            ({"model": folder}, "model")
            for folder in ("/models/x", "../x", "~/x", "a/b/c", f"{checkpoint.path}/../..")
        ),
        ({"loss": {"name": "distill", "teacher": "/models/x"}}, "loss.teacher"),
        ({"engine": {"vllm": {"urls": ["http://vllm.invalid"]}}}, "engine.vllm.urls"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"mirror": {"wandb": {}}}, "mirror.wandb"),
        ({"mirror": {"tensorboard": True}}, "mirror.tensorboard"),
    ):
        body = {"name": "x", "environment": environment, "config": HUB | change}
        for route in ("preflights/", "runs/"):
            assert refused(member.api.post(route, body)) == [f"config.{field}"]
            coder.api.create(route, **body)
        if field != "model":
            forked = member.api.post(f"checkpoints/{checkpoint.pk}/forks/", {"config": change})
            assert refused(forked) == [f"config.{field}"]
    body = {"name": "x", "kind": "evaluation", "environment": environment, "config": {"model": "/models/x"}}
    assert refused(member.api.post("runs/", body)) == ["config.model"]
    assert refused(member.api.post("memory-plans/", {**body, "kind": "training"})) == ["config.model"]
    assert refused(member.api.post("prompt-previews/", {"environment": environment, "model": "/x"})) == [
        "model"
    ]
    page = member.page.post("/runs/new/", {"environment": environment, "config.model": "/models/x"})
    assert page.status_code == 400 and "permission to write code" in page.text


def test_only_the_projects_own_checkpoints_are_free(member, elsewhere):
    checkpoint, environment = Checkpoint.objects.get(), Environment.objects.get().pk
    Run.objects.update(config={**checkpoint.run.config, "model": "/models/x"})
    member.api.create(f"checkpoints/{checkpoint.pk}/forks/")
    member.api.create("runs/", name="x", kind="evaluation", environment=environment, checkpoint=checkpoint.pk)

    outsider, forks = person("outsider", {elsewhere: "member"}), Fork.objects.count()
    body = {
        "name": "x",
        "environment": own_records(outsider.api)[1],
        "config": {"model": str(checkpoint.path)},
    }
    assert refused(outsider.api.post("runs/", body)) == ["config.model"]
    person("coder", {elsewhere: "member"}, writes_code=True).api.create("runs/", **body)
    assert Fork.objects.count() == forks  # Its lineage would name the other project's run.


def test_a_webhooks_url_needs_it(project):
    owner = person("lead", {project: "owner"})
    assert refused(owner.api.post("webhooks/", {"name": "x", "url": "https://ci.invalid/"})) == ["url"]
    route = f"webhooks/{owner.api.results('webhooks/')[0]['id']}/"
    assert refused(owner.api.patch(route, {"url": "https://ci.invalid/other"})) == ["url"]
    assert owner.api.patch(route, {"enabled": False, "project": None}).json()["project"] == project.pk


def test_a_checkpoints_own_chat_settings_are_inherited_without_it(member):
    environment, checkpoint = Environment.objects.get().pk, Checkpoint.objects.get()
    trained = {"chat_template": "{{ messages }}", "chat_template_kwargs": {"enable_thinking": False}}
    Run.objects.update(config=checkpoint.run.config | trained)
    by_path = {"name": "x", "environment": environment, "config": {"model": str(checkpoint.path)}}
    evaluation = {"name": "x", "kind": "evaluation", "environment": environment, "checkpoint": checkpoint.pk}
    for route, body in (
        ("runs/", by_path),
        ("preflights/", by_path),
        ("runs/", evaluation),
        (f"checkpoints/{checkpoint.pk}/forks/", {"config": {"steps": 1}}),
    ):
        assert trained.items() <= member.api.create(route, **body)["config"].items()
    preview = {"environment": environment, "model": str(checkpoint.path)}
    assert trained.items() <= member.api.create("prompt-previews/", **preview).items()

    thinking = member.api.create("runs/", **evaluation, config={"chat_template_kwargs": {}})
    assert thinking["config"]["chat_template_kwargs"] == {}
    assert clone_of(Run.objects.get(pk=thinking["id"])).config["chat_template_kwargs"] == {}
    other = {"chat_template": "{{ messages[0] }}"}
    assert refused(member.api.post("runs/", evaluation | {"config": other})) == ["config.chat_template"]
    assert refused(member.api.post("prompt-previews/", preview | other)) == ["chat_template"]


def test_every_setting_of_a_run_that_takes_free_text_has_been_considered():
    """A new one that can hold a path, a URL or an argument belongs in `check_run_settings`."""
    schema = RunConfig.model_json_schema()
    free_text = {
        f"{title}.{name}"
        for title, section in {"RunConfig": schema, **schema["$defs"]}.items()
        for name, field in section.get("properties", {}).items()
        if any(kind in (text := json.dumps(field)) for kind in ('"string"', '"object"'))
        if '"enum"' not in text and '"const"' not in text
    }
    assert free_text == {
        *(
            "RunConfig.model",
            "RunConfig.chat_template",
            "Distill.teacher",
            "VllmConfig.urls",
            "WandbMirror.project",
            "WandbMirror.entity",
        ),
        "LoraConfig.target_modules",
        "RunConfig.chat_template_kwargs",
        "RunConfig.processor_kwargs",
    }


def test_scoring_other_tasks_with_somebodys_code_needs_it(member, coder):
    environment, run = Environment.objects.get(), Run.objects.get().pk
    other = member.api.upload(b"text,label\na,b\n").json()["id"]
    route = f"environments/{environment.pk}/"
    assert coder.api.patch(route, {"dataset": other, "eval_dataset": None}).status_code == 200
    assert refused(member.api.post("rescores/", {"run": run, "revision": 2})) == ["revision"]
    assert refused(member.api.post("reward-trials/", {"environment": environment.pk, "run": run})) == ["run"]
    coder.api.create("rescores/", run=run, revision=2)
    member.api.create("rescores/", run=run, revision=1)
    assert member.api.patch(route, {"rewards": [{"kind": "think_format"}]}).status_code == 200
    member.api.create("rescores/", run=run)


def test_a_hub_name_that_is_a_folder_here_needs_it(member, coder, tmp_path, monkeypatch):
    (tmp_path / HUB["model"]).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    body = {"name": "x", "environment": Environment.objects.get().pk, "config": HUB}
    assert refused(member.api.post("runs/", body)) == ["config.model"]
    coder.api.create("runs/", **body)
