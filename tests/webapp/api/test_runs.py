import pytest

from webapp.runs.models import Evaluation, Step


def test_a_new_run_is_queued_with_its_defaults_filled_in(api, run, environment):
    record = api.get(f"runs/{run.pk}/").json()
    assert (record["status"], record["step"], record["error"]) == ("queued", 0, "")
    assert (record["environment"], record["config"]["loss"]["name"]) == (environment, "dppo")
    assert api.results("runs/", status="queued", environment=environment) == [record]
    assert api.results("runs/", status="failed") == []


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"config": {}}, "config.model"),
        ({"config": []}, "config"),
        ({"config": {"model": "m", "optimizer": {"learning_rte": 1}}}, "config.optimizer.learning_rte"),
        ({"config": {"model": "m", "sampling": {"top_p": 0.8}}}, "config.sampling.top_p"),
        ({"kind": "evaluation", "config": {"model": "m", "steps": 1}}, "config.steps"),
        ({"kind": "other"}, "kind"),
        ({"environment": 0}, "environment"),
        ({"steps": 3}, "steps"),
    ],
)
def test_a_bad_launch_is_refused_by_field(api, environment, change, field):
    response = api.post(
        "runs/", {"name": "r", "environment": environment, "config": {"model": "m"}, **change}
    )
    assert (response.status_code, list(response.json())) == (400, [field])


def test_pause_resume_and_stop_follow_the_status(api, run):
    actions = ["resume", "pause", "pause", "resume", "stop", "stop", "resume"]
    responses = [api.post(f"runs/{run.pk}/{action}/") for action in actions]
    outcomes = [each.json()["status"] if each.status_code == 200 else each.status_code for each in responses]
    assert outcomes == [409, "paused", 409, "queued", "stopped", 409, 409]


def test_only_an_evaluation_takes_a_checkpoint(api, environment, checkpoint):
    body = {"name": "r", "environment": environment, "checkpoint": checkpoint.pk}
    assert list(api.post("runs/", body).json()) == ["checkpoint"]
    record = api.create("runs/", **body, kind="evaluation")
    assert (record["kind"], record["checkpoint"], record["config"]["model"]) == (
        "evaluation",
        checkpoint.pk,
        "m",
    )


def test_metrics_and_evals_are_flat_and_in_order(api, run):
    for step in (2, 1):
        Step.objects.create(run=run, attempt=1, step=step, metrics={"loss": step / 2})
    Evaluation.objects.create(run=run, attempt=1, step=0, tasks=2, reward_mean=0.5, metrics={"unscored": 1})
    assert api.results(f"runs/{run.pk}/metrics/") == [{"step": 1, "loss": 0.5}, {"step": 2, "loss": 1.0}]
    [result] = api.results(f"runs/{run.pk}/evals/")
    assert result.items() >= {"step": 0, "tasks": 2, "reward_mean": 0.5, "unscored": 1}.items()


def test_a_step_has_its_flat_and_unscored_rollouts_and_no_held_out_ones(api, run, store_group):
    store_group([1.0, None], step=1)
    store_group([0.0, 0.0], step=1, status="flat")
    store_group([0.3], step=2)
    evaluation = Evaluation.objects.create(run=run, attempt=1, step=1, tasks=1)
    store_group([0.7], status="evaluated", evaluation=evaluation)
    path = f"runs/{run.pk}/rollouts/"
    assert [each["reward"] for each in api.results(path, step=1)] == [1.0, None, 0.0, 0.0]
    assert [(each["reward"], each["step"]) for each in api.results(path, eval_step=1)] == [(0.7, None)]
    assert len(api.results(path)) == len(api.results("rollouts/", run=run.pk)) == 6


def test_a_rollout_has_whole_prompts_and_any_text(api, store_group):
    [row] = store_group([1.0], text="a\0b\ud800", step=1)
    record = api.get(f"rollouts/{row.pk}/").json()
    assert (record["group"], record["task"], record["advantage"]) == (row.group_id, 1, 1.0)
    assert record["messages"][0]["content"] == "a\0b\ud800"
    assert record["calls"][1] == {
        "reward": None,
        "advantage": None,
        "prompt_ids": [1, 2, 3, 4],
        "image_spans": [],
        "output_ids": [5, 6],
        "logprobs": [-1.0, -2.0],
        "versions": [0, 1],
        "trained": True,
        "finish_reason": "length",
        "parent": 0,
    }


def test_an_export_is_merged_by_default_and_has_no_download_yet(api, run, checkpoint):
    assert api.results(f"runs/{run.pk}/checkpoints/")[0]["path"] == str(checkpoint.path)
    path = f"checkpoints/{checkpoint.pk}/exports/"
    assert list(api.post(path, {"format": "adapter"}).json()) == ["format"]
    export = api.post(path).json()
    assert (export["format"], export["status"]) == ("merged", "queued")
    assert api.get(f"exports/{export['id']}/download/").status_code == 409
