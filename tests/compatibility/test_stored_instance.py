"""What a release stored opens whole. See docs/releasing.md."""

import copy
import io
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from websockets.sync.client import connect

from tests.compatibility import stored
from tests.compatibility.narrowing import changes
from tests.compatibility.stored import RELEASES
from tests.support.instance import ENDED, Instance
from tests.support.receiver import receiving
from tests.support.waiting import wait_until

FIRST, *LATER = sorted(RELEASES.iterdir())


@pytest.fixture(
    scope="module",
    params=[FIRST, *(pytest.param(each, marks=pytest.mark.full) for each in LATER)],
    ids=lambda folder: folder.name,
)
def opened(request, tmp_path_factory):
    """The present code on a release's instance. It is read back at once, before any test changes it."""
    release, folder = request.param, tmp_path_factory.mktemp("release").resolve()
    facts = json.loads((release / "instance.json").read_text())
    released = json.loads(stored.read(release / "answers.json.gz"))
    with receiving() as receiver:
        instance = Instance(folder / "home", COPPICE_WEBHOOK_HOSTS=receiver.host)
        instance.token = facts["token"]
        try:
            stored.restore(release, folder)
            instance.start()
            present = {path: stored.answer(instance, path) for path in released}
            # The release's receiver had another port.
            instance.api.patch(f"webhooks/{facts['webhook']['id']}/", json={"url": receiver.url})
            yield SimpleNamespace(
                instance=instance,
                receiver=receiver,
                released=released,
                present=present,
                is_first=release == FIRST,
                **facts,
            )
        finally:
            instance.discard()


def assert_kept(old, new, where):
    assert not (found := list(changes(old, new, where))), "\n".join(found[:40])


def test_the_stored_token_reads_every_record_as_the_release_did(opened):
    present = copy.deepcopy(opened.present)
    for path in (each for each in present if each.startswith("comparison/?")):
        # It counts the settings that two runs share, and there may be new ones.
        present[path]["same"] = min(present[path]["same"], opened.released[path]["same"])
        # The stored fork now states that it stacks its adapter, which its parent does not.
        if opened.is_first and (rows := present[path].get("settings")):
            present[path]["settings"] = [row for row in rows if row["name"] != "lora.stack"]
    if opened.is_first:  # It counted a group of one as keeping its order.
        summary = present["rescores/1/summary/"]
        summary["changes"]["same"] += summary["unranked"]
    assert_kept(opened.released, present, "GET ")


def test_new_defaults_do_not_reach_a_stored_run(opened):
    before = opened.released[f"runs/{opened.paused_run}/"]["config"]
    now = opened.present[f"runs/{opened.paused_run}/"]["config"]
    for name, as_started in {"base_weights": "float32", "tool_call_format": "generic"}.items():
        assert now[name] == before.get(name, as_started)


def test_prometheus_finds_its_metrics(opened):
    assert_kept(opened.prometheus, stored.scraped(opened.instance), "metric")


def test_the_pages_show_the_records(opened):
    with stored.browser(opened.instance) as owner:
        owner.get(opened.instance.sign_in_url)
        for path, text in opened.pages.items():
            page = owner.get(path)
            assert (page.status_code, text in page.text) == (200, True), (path, text)


def test_the_websocket_replays_the_stored_events(opened):
    instance, run = opened.instance, opened.paused_run
    events = opened.released[f"runs/{run}/events/?page_size=1000"]["results"]
    url = f"{instance.url.replace('http', 'ws', 1)}/ws/runs/{run}/"
    with connect(url, additional_headers=instance.headers, proxy=None, open_timeout=30) as socket:
        assert_kept(events, [json.loads(socket.recv(30)) for _ in events], "event")


def test_a_second_user_keeps_their_password_and_their_role(opened):
    viewer = opened.viewer
    with stored.browser(opened.instance) as client:
        stored.submit(client, "/sign-in/", username=viewer["username"], password=viewer["password"])
        projects = client.get("/api/v1/projects/").json()["results"]
        assert [(each["id"], each["role"]) for each in projects] == [(viewer["project"], "viewer")]
        assert client.get(f"/api/v1/runs/{opened.paused_run}/").status_code == 404


def test_the_webhook_signs_with_its_stored_secret(opened):
    opened.instance.post(f"webhooks/{opened.webhook['id']}/test/")
    wait_until(
        lambda: (
            "webhook.test" in [each["type"] for each in opened.receiver.verified(opened.webhook["secret"])]
        ),
        60,
        lambda: opened.instance.results("webhook-deliveries/")[0],
    )


def test_the_run_file_and_its_key_still_mean_the_same_run(opened):
    run_file = opened.instance.home.parent / "run-file" / "run.yaml"
    result = opened.instance.command("run", run_file, "--key", opened.keyed_run["key"], "--detach")
    assert (result.returncode, result.stdout.strip()) == (0, str(opened.keyed_run["id"])), result.stderr


def logprobs(folder, ids):
    """Of each token but the first, by transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM

    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def test_the_export_loads_and_its_checkpoint_exports_the_same_again(opened, tmp_path):
    instance, ids = opened.instance, list(range(3, 20))

    def downloaded(export):
        path, folder = f"exports/{export}/", tmp_path / str(export)
        wait_until(lambda: instance.get(path)["status"] in ENDED, 180, lambda: instance.get(path))
        response = instance.api.get(f"{path}download/")
        assert response.status_code == 200, instance.get(path)
        zipfile.ZipFile(io.BytesIO(response.content)).extractall(folder)
        [config] = folder.rglob("config.json")
        return logprobs(config.parent, ids)

    # It is of the fork: an adapter, whose base is an adapter too.
    checkpoint = instance.get(f"exports/{opened.export}/")["checkpoint"]
    again = instance.post(f"checkpoints/{checkpoint}/exports/", format="merged")["id"]
    assert again != opened.export
    released = downloaded(opened.export)
    outdated = [instance.get(f"exports/{each}/")["outdated"] for each in (opened.export, again)]
    assert outdated == [opened.is_first, False]
    assert downloaded(again) == pytest.approx(released, abs=1e-3)
    assert logprobs(instance.home.parent / "model", ids) != pytest.approx(released, abs=0.05)


@pytest.fixture(scope="module")
def resumed(opened):
    """The paused run at its end, with the folders of its checkpoints and its first rollout since the pause."""
    instance, run = opened.instance, opened.paused_run
    [pause] = instance.results(f"runs/{run}/checkpoints/")
    instance.post(f"runs/{run}/resume/")
    instance.wait_for(run, "succeeded", seconds=200)
    first = instance.results(f"runs/{run}/rollouts/", step=pause["step"] + 1)[0]
    return SimpleNamespace(
        paused_at=pause["step"],
        before=Path(pause["path"]),
        after=Path(instance.results(f"runs/{run}/checkpoints/")[-1]["path"]),
        rollout=instance.get(f"rollouts/{first['id']}/"),
        metrics=instance.results(f"runs/{run}/metrics/"),
    )


def test_the_paused_run_keeps_its_steps_and_ends_as_it_did_under_the_release(opened, resumed):
    earlier = opened.released[f"runs/{opened.paused_run}/metrics/"]["results"]
    assert 0 < len(earlier) == resumed.paused_at < len(resumed.metrics)
    assert_kept(earlier, resumed.metrics[: resumed.paused_at], "step")
    assert_kept(opened.course, stored.course_of(opened.instance, opened.paused_run), "course")
    seconds = [each["train_seconds"] for each in resumed.metrics]
    assert seconds == sorted(seconds)


def test_the_paused_run_goes_on_from_its_weights_and_its_optimizer(opened, resumed):
    import torch

    [call] = resumed.rollout["calls"]
    ids, sampled = call["prompt_ids"] + call["output_ids"], len(call["output_ids"])
    assert set(call["versions"]) == {resumed.paused_at}
    assert logprobs(resumed.before, ids)[-sampled:] == pytest.approx(call["logprobs"], abs=1e-3)
    untrained = logprobs(opened.instance.home.parent / "model", ids)
    assert untrained[-sampled:] != pytest.approx(call["logprobs"], abs=1e-3)

    updates = sum(each["grad_norm"] > 0 for each in resumed.metrics)
    assert {int(each["step"]) for each in torch.load(resumed.after / "optimizer.pt").values()} == {updates}


def test_a_manifest_keeps_its_fields_unless_its_format_rises(resumed):
    """Most have defaults, so one that was renamed would be passed over in silence."""
    old, new = (json.loads((each / "coppice.json").read_text()) for each in (resumed.before, resumed.after))
    assert new["format"] > old["format"] or old.keys() <= new.keys()


def test_the_secret_decrypts_to_its_value(opened, resumed):
    """The prompt has the value, and only a run that knows it can put the name in its place."""
    assert resumed.rollout["messages"][0]["content"] == f"[secret {opened.secret['name']}]"


@pytest.mark.full
def test_the_finished_fork_takes_more_steps_and_stays_on_its_parents_adapter(opened):
    instance = opened.instance
    [fork] = (run for run in instance.results("runs/") if "/checkpoints/" in run["config"]["model"])
    assert (fork["status"], fork["config"]["lora"]["stack"]) == ("succeeded", True)
    instance.post(f"runs/{fork['id']}/resume/", config={"steps": fork["step"] + 1})
    assert instance.wait_for(fork["id"], "succeeded", seconds=600)["step"] == fork["step"] + 1
    saved = Path(instance.results(f"runs/{fork['id']}/checkpoints/")[-1]["path"])
    assert (
        "/checkpoints/" in json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"]
    )
