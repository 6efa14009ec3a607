import itertools
import json

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts.errors import CoppiceError
from tests.webapp.pages.html_forms import fields_of
from trainer.config import RunConfig
from webapp.launching import sweep_results
from webapp.launching.models import Preflight, Sweep
from webapp.launching.run_files import write_values
from webapp.projects.models import AuditEntry
from webapp.run_files.grids import typed_values
from webapp.run_files.run_file import load_run_file
from webapp.runs.models import Evaluation, Run, Step

RATE = "optimizer.learning_rate"


def body(environment, grid, **config):
    return {"name": "rates", "environment": environment.pk, "config": {"model": "m", **config}, "grid": grid}


def configs_of(sweep):
    return [run.config for run in sweep.runs.order_by("id")]


def test_each_combination_is_one_run_with_its_own_defaults(api, routing):
    grid = {"loss.name": ["dppo", "dr_grpo"], "lora": [None, {"rank": 4}], "epochs": [1], "seed": [5, 6]}
    sent, key = body(routing, grid, steps=9), {"Idempotency-Key": "once"}
    sweep = api.post("sweeps/", sent, headers=key).json()
    expected = [
        RunConfig(model="m", epochs=1, seed=seed, loss={"name": loss}, lora=lora).model_dump(mode="json")
        for seed, loss, lora in itertools.product(grid["seed"], grid["loss.name"], grid["lora"])
    ]
    assert configs_of(Sweep.objects.get()) == expected
    assert [run["variant"] for run in sweep["runs"]] == [0, 1, 2, 3] * 2
    assert sweep["runs"][2]["name"] == "rates: loss.name=dr_grpo, lora=null, epochs=1, seed=5"
    assert api.post("sweeps/", sent, headers=key).json()["id"] == sweep["id"] and Run.objects.count() == 8

    first, second = (run["id"] for run in sweep["runs"][:2])
    Run.objects.filter(pk=first).update(status="succeeded")
    Run.objects.filter(pk=second).update(status="running")
    stopped = api.post(f"sweeps/{sweep['id']}/stop/").json()
    assert stopped["statuses"] == {"running": 1, "succeeded": 1, "stopped": 6}
    assert Run.objects.get(pk=second).requested == "stopped"
    assert list(AuditEntry.objects.filter(record_type="sweep").order_by("id").values_list("action")) == [
        ("launch",),
        ("stop",),
    ]


def test_a_sweeps_key_lasts_until_its_last_run_is_deleted(api, routing):
    def launch():
        return api.post(
            "sweeps/", body(routing, {"seed": [1, 2]}), headers={"Idempotency-Key": "once"}
        ).json()

    sweep = launch()
    first, second = (run["id"] for run in sweep["runs"])
    api.post(f"sweeps/{sweep['id']}/stop/")
    api.post("records/delete/", {"runs": [first]})
    assert [run["id"] for run in launch()["runs"]] == [second]
    api.post("records/delete/", {"runs": [second]})
    assert launch()["id"] != sweep["id"]


def test_a_sweep_is_renamed_and_a_newer_name_is_not_overwritten_unseen(api, browser, routing):
    pk = api.create("sweeps/", **body(routing, {"seed": [1]}))["id"]
    page = f"/runs/sweeps/{pk}/rename/"
    assert page in browser.get(f"/runs/sweeps/{pk}/").text
    typed = {"version": browser.get(page).context["edit"].version, "name": "mine"}
    assert browser.post(page, typed | {"name": " "}).status_code == 400
    assert api.patch(f"sweeps/{pk}/", {"name": " "}).status_code == 400
    assert api.patch(f"sweeps/{pk}/", {"name": "newer"}).json()["name"] == "newer"
    clash = browser.post(page, typed)
    assert clash.status_code == 409 and 'value="mine"' in clash.text and Sweep.objects.get().name == "newer"
    assert browser.post(page, typed | {"version": clash.context["edit"].version}).status_code == 302
    assert (Sweep.objects.get().name, Run.objects.get().name) == ("mine", "rates: seed=1")
    assert AuditEntry.objects.filter(action="change", record_type="sweep").count() == 2


def test_a_grid_with_any_fault_makes_nothing(api, routing):
    refusals = [
        ({RATE: [1e-5, -1]}, 400, f"grid.{RATE}", "With learning_rate=-1: "),
        ({"optimiser.learning_rate": [1]}, 400, "grid.optimiser.learning_rate", "Did you mean 'optimizer'?"),
        ({"seed": [0, 1, 0]}, 400, "grid.seed", "0 and 0 give the same run"),
        ({"loss.name": ["sft"], "group_size": [4, 8]}, 400, "grid.group_size", "4 and 8 give the same run"),
        # Only the last run's launch finds this: it has fewer steps than its warm-up.
        (
            {"epochs": [9, 0.1], "optimizer.warmup_steps": [5]},
            400,
            "grid.optimizer.warmup_steps",
            "epochs=0.1",
        ),
        ({"lora": [{}], "lora.rank": [4]}, 400, "grid.lora.rank", "part of lora"),
        ({"optimizer": {"learning_rate": [1]}}, 400, "grid.optimizer", "with a dot"),
        ({"seed": []}, 400, "grid.seed", "one or more"),
        ({"\ud800": [1]}, 400, "grid", "no setting's name"),
        ([], 400, "grid", "list of values"),
        (
            {"engine.vllm.urls": [["http://a.invalid"]], "seed": [0, 1]},
            400,
            "config.engine.vllm.urls",
            "share",
        ),
        ({"seed": list(range(101))}, 413, "grid", "101 runs"),
        ({name: list(range(1000)) for name in "abcdefgh"}, 413, "grid", "at most 100"),
    ]
    for grid, status, field, words in refusals:
        response = api.post("sweeps/", body(routing, grid))
        assert response.status_code == status and words in response.json()[field][0], grid
    assert not (Run.objects.exists() or Sweep.objects.exists())
    assert not AuditEntry.objects.filter(action="launch").exists()


def test_results_are_the_mean_and_deviation_over_seeds(api, browser, routing, monkeypatch):
    sweep = api.create("sweeps/", **body(routing, {RATE: [1e-5, 3e-5], "seed": [0, 1, 2]}))
    rewards = np.random.default_rng(0).random((3, 2, 7))  # By seed, rate and step.
    for at, run in enumerate(Run.objects.order_by("id")):
        has_failed = at == 5
        Run.objects.filter(pk=run.pk).update(
            status=["succeeded", "failed"][has_failed], step=7 - 4 * has_failed
        )
        for step, reward in enumerate(rewards[divmod(at, 2)][: 7 - 4 * has_failed], 1):
            Step.objects.create(run=run, attempt=1, step=step, metrics={"reward_mean": -reward})
            Evaluation.objects.create(run=run, attempt=1, step=step, tasks=1, reward_mean=reward)
        Evaluation.objects.create(run=run, attempt=0, step=1, tasks=1, reward_mean=99, superseded=True)

    def spread(values):
        return pytest.approx({"mean": values.mean(), "std": values.std(ddof=1), "count": len(values)})

    path = f"sweeps/{sweep['id']}"
    for variant, own in zip(
        api.get(f"{path}/results/").json()["variants"], [rewards[:, 0], rewards[:2, 1]], strict=True
    ):
        assert variant["held_out"] == spread(own[:, -1]) and variant["reward"] == spread(-own[:, -1])
        assert variant["best_held_out"] == spread(own.max(axis=1)) and variant["final"]
    curve = api.get(f"{path}/curves/").json()["variants"][1]
    for at, step in enumerate(curve["steps"]):
        values = rewards[: 3 if step <= 3 else 2, 1, step - 1]
        assert {name: curve[name][at] for name in ("mean", "std", "count")} == spread(values)
    monkeypatch.setattr(sweep_results, "MAX_POINTS", 3)
    thinned = api.get(f"{path}/curves/", {"metric": "reward_mean"}).json()["variants"][0]
    assert thinned["steps"] == [1, 3, 6, 7]
    assert thinned["mean"] == pytest.approx(-rewards[:, 0, [0, 2, 5, 6]].mean(axis=0))
    assert api.get(f"{path}/curves/", {"metric": "nothing"}).status_code == 400
    page = browser.get(f"/runs/{path}/").text
    assert f"{rewards[:2, 1, -1].mean():.3f}" in page and "2 of 3" in page and "1 run failed" in page


def test_evaluations_of_a_checkpoint_have_results_though_their_runs_stay_at_step_0(api, routing):
    trained = Run.objects.get(pk=api.create("sweeps/", **body(routing, {"seed": [0]}))["runs"][0]["id"])
    checkpoint = trained.checkpoints.create(attempt=1, step=20, relative_path="20", size_bytes=1)
    fields = body(routing, {"seed": [0, 1]}) | {"kind": "evaluation", "checkpoint": checkpoint.pk}
    sweep = api.create("sweeps/", **fields)
    for run, reward in zip(sweep["runs"], (0.25, 0.75), strict=True):
        Evaluation.objects.create(run_id=run["id"], attempt=1, step=20, tasks=1, reward_mean=reward)
        assert api.get(f"runs/{run['id']}/").json()["last_held_out_reward"] == reward
    (variant,) = api.get(f"sweeps/{sweep['id']}/results/").json()["variants"]
    assert variant["held_out"] == pytest.approx({"mean": 0.5, "std": 0.125**0.5, "count": 2})
    assert api.get(f"sweeps/{sweep['id']}/curves/").json()["variants"][0]["mean"] == [0.5]


def test_the_form_a_file_a_clone_and_a_preflight_launch_the_same_sweep(browser, routing):
    # `group` is the default, but not under dr_grpo, so it must not be dropped on the way.
    typed = {"config.advantage.scale": "group", "config.steps": "7", "seeds": "1, 2"}
    typed |= {"grid.3.setting": "loss.name", "grid.3.values": "dppo, dr_grpo"}
    typed = fields_of(browser.get("/runs/new/")) | typed
    refused = browser.post("/runs/new/", typed | {"grid.3.values": "dppo, nothing"})
    assert 'id="grid.3.values-problems"' in refused.text and fields_of(refused)["seeds"] == "1, 2"
    assert browser.post("/runs/new/", typed).url == f"/runs/sweeps/{Sweep.objects.get().pk}/"

    text = browser.post("/runs/new/", typed | {"then": "yaml"}).context["text"]
    assert yaml.safe_load(text)["grid"] == {"loss.name": ["dppo", "dr_grpo"], "seed": [1, 2]}
    assert yaml.safe_load(text)["config"]["steps"] == 7
    browser.post("/runs/new/", fields_of(browser.post("/runs/new/yaml/", {"yaml": text})))
    browser.post("/runs/new/", fields_of(browser.get(f"/runs/new/?clone={Run.objects.last().pk}&sweep")))
    browser.post("/runs/new/", typed | {"then": "preflight"})
    tried = Preflight.objects.get().pk
    browser.post("/runs/new/", fields_of(browser.get(f"/runs/new/?preflight={tried}")))
    assert browser.post(f"/runs/preflights/{tried}/launch/").url.startswith("/runs/sweeps/")
    first, *others = map(configs_of, Sweep.objects.order_by("id"))
    assert others == [first] * 4 and [each["advantage"]["scale"] for each in first] == ["group"] * 4


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text("a1e-,:#[{'\" \n"),
            lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("rank"), inner),
            max_leaves=3,
        ),
        min_size=1,
        max_size=3,
    )
)
def test_values_come_back_from_their_text(values):
    assert json.dumps(typed_values(write_values(values), "grid")) == json.dumps(values)


def test_the_command_lines_values_take_the_place_of_the_files(tmp_path):
    (tmp_path / "local").mkdir()
    path = tmp_path / "run.yaml"
    path.write_text(
        "environment: 1\nconfig: {model: m, epochs: 2}\ngrid: {model: [local, hub], seed: [0, 1]}"
    )
    assert load_run_file(path).launch["grid"]["model"] == [str(tmp_path / "local"), "hub"]
    values = {"name": "mine", "steps": 3, "lora.rank": 4, "model": "other"}
    launch = load_run_file(path, values, {RATE: [1e-5]}).launch
    assert (launch["name"], launch["grid"]) == ("mine", {"seed": [0, 1], RATE: [1e-5]})
    assert launch["config"] == {"model": "other", "steps": 3, "lora": {"rank": 4}}
    assert "grid" not in load_run_file(path, {"model": "m", "config.seed": 4}).launch
    with pytest.raises(CoppiceError, match="Did you mean 'steps'"):
        load_run_file(path, {"stpes": 3})
