from dataclasses import replace

import pytest

from rollouts import types
from tests.support.records import AWKWARD, REWARD, SHOWN, make_environment
from tests.webapp.pages.test_runs import queries_of
from webapp.environments.services import draft_of, keep_discovered, revise_environment
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Evaluation
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group
from webapp.trajectories.records import save_rollouts


def launch(environment, **config):
    mix = [MixEntry(environment)]
    return launch_training(name="run", mix=mix, config={"model": "m", **config}, user=environment.created_by)


def evaluate(run, step, rewards):
    """Each task's rewards, or its one. Returns the evaluation's name."""
    evaluation = Evaluation.objects.create(run=run, attempt=1, step=step, tasks=len(rewards))
    own = {"run": run, "attempt": 1, "version": step, "environment": run.first, "evaluation": evaluation}
    for task, samples in enumerate(rewards):
        group = Group.objects.create(**own, status="evaluated", task=task)
        rollouts = [
            types.Rollout([], [{"role": "user", "content": f"question {task}"}], AWKWARD, reward=reward)
            for reward in (samples if isinstance(samples, list) else [samples])
        ]
        save_rollouts([(group.pk, types.Group(task, rollouts))])
    return f"{run.pk}:{step}"


def paired(client, before, after, **query):
    return client.get("/api/v1/comparison/tasks/", {"before": before, "after": after, **query}).json()


def test_settings_prompts_and_reward_code_are_diffed(browser, routing, owner):
    first, draft = launch(routing), draft_of(routing)
    rewards = [{"kind": "python", "name": "topic", "code": REWARD.replace("==", "<=")}]
    spec = {"prompt": {"user": "Sort: {{ text }}"}, "rewards": rewards}
    second = launch(revise_environment(routing, replace(draft, spec=spec), user=owner), group_size=16)
    evaluations = evaluate(first, 0, [0, 1]), evaluate(second, 0, [1, 1])
    found = browser.get(f"/api/v1/comparison/?run={first.pk}&run={second.pk}").json()
    settings = {each["name"]: each["values"] for each in found["settings"]}
    assert settings == {"group_size": ["8", "16"], "environment.revision": ["1", "2"]}
    diffs = {each["name"]: each["diff"] for each in found["texts"]}
    assert diffs["environment.prompt.user"][1:] == ["-{{ text }}", "+Sort: {{ text }}"]
    assert "+    return float(completion <= task['label'])" in diffs["environment.rewards.topic.code"]
    page = browser.get(f"/compare/?run={first.pk}&run={second.pk}").text
    assert "<ins>+    return float(completion &lt;= " in page and "<mark>16</mark>" in page
    assert "Their rewards differ" in paired(browser, *evaluations)["caveats"][0]


def test_tasks_are_paired_with_students_interval(browser, routing):
    run = launch(routing)
    before = evaluate(run, 0, [0] * 8 + [1, [1, 0], 1, None])
    after = evaluate(run, 10, [1] * 8 + [0, [0.5, None], None, 1])
    found = paired(browser, before, after, page_size=6)
    assert [found[key] for key in ("tasks", "unpaired", "better", "worse", "unchanged")] == [10, 2, 8, 1, 1]
    # The differences have mean 0.7 and deviation 0.675, and t is 2.262 at 9 degrees of freedom.
    assert (found["low"], found["high"]) == pytest.approx((0.217, 1.183), abs=1e-3)
    assert (found["verdict"], found["caveats"]) == ("better", [])
    worst = found["results"][0]
    assert (worst["task"], worst["difference"]) == (8, -1)
    last = browser.get(found["next"]).json()
    assert (len(last["results"]), last["next"]) == (4, None)
    assert paired(browser, after, before)["verdict"] == "worse"
    page = browser.get(f"/compare/?run={run.pk}").text
    assert all(text in page for text in (f"/groups/{worst['after_group']}/", "question 8", SHOWN))
    assert "question 7" not in page


def test_a_few_changes_are_not_a_verdict(browser, routing):
    run = launch(routing)
    assert paired(browser, evaluate(run, 0, [0, 0, 0]), evaluate(run, 1, [1, 1, 1]))["verdict"] == "unclear"


def test_only_the_same_tasks_are_paired(browser, routing, owner):
    runs = [launch(routing), launch(make_environment(owner))]
    names = [evaluate(run, 0, [1, 0]) for run in runs]
    assert paired(browser, *names)["tasks"] == 2  # The same file, uploaded twice.
    for run in runs:
        own = keep_discovered(name="own", rows=[{"seed": run.pk}], project=run.project, user=owner)
        run.environments.update(eval_dataset=own)
    assert "different datasets" in paired(browser, *names)["after"][0]
    assert "different datasets" in browser.get("/compare/", {"run": [run.pk for run in runs]}).text
    for run in runs:
        own = keep_discovered(name="own", rows=[{"seed": 1}, {"seed": 2}], project=run.project, user=owner)
        run.environments.update(eval_dataset=own)
    assert paired(browser, *names)["tasks"] == 2


def test_in_a_mix_each_environment_is_paired_with_itself(browser, routing, owner):
    other = make_environment(owner)
    mixed = launch_training(
        name="mix", mix=[MixEntry(routing), MixEntry(other)], config={"model": "m"}, user=owner
    )
    names = evaluate(mixed, 0, [1, 0]), evaluate(launch(other), 0, [1, 0])
    assert "No task was scored in both" in paired(browser, *names)["after"][0]
    mixed.groups.update(environment=mixed.environments.last())
    assert paired(browser, *names)["tasks"] == 2


def test_bad_choices_are_named(browser, played_run):
    assert "RUN:STEP" in paired(browser, "latest", "1:0")["before"][0]
    assert (
        "no evaluation at step 5" in paired(browser, f"{played_run.pk}:0", f"{played_run.pk}:5")["after"][0]
    )
    assert browser.get("/api/v1/comparison/").status_code == 400
    assert browser.get("/api/v1/comparison/", {"run": range(1, 9)}).status_code == 400
    assert "There is no run 987654" in browser.get("/compare/?run=987654").text
    assert "Choose runs to compare" in browser.get("/compare/").text


def test_queries_do_not_grow_with_runs_or_tasks(browser, routing):
    def queries(count, tasks):
        runs = [launch(routing) for _ in range(count)]
        for reward, run in enumerate(runs):
            evaluate(run, 0, [-reward] * tasks)
        return queries_of(browser, "/compare/?" + "&".join(f"run={run.pk}" for run in runs))

    assert queries(2, 2) == queries(5, 12)


def test_runs_of_one_name_are_told_apart_and_four_tasks_get_one_verdict(browser, routing):
    first, second = launch(routing), launch(routing)
    second.changes.create(attempt=2, step=3, settings={"steps": {"old": 3, "new": 5}}, effect=0)
    found = paired(browser, evaluate(first, 0, [0, 0, 0, 0]), evaluate(second, 0, [1, 1, 1, 0.9]))
    assert (found["verdict"], found["reason"]) == (
        "unclear",
        "Only 4 tasks changed. It takes 6 to rule out chance.",
    )
    page = browser.get(f"/compare/?run={first.pk}&run={second.pk}")
    assert found["reason"] in page.text and "95% interval:" not in page.text
    assert all(f"run (#{each.pk}), step 0" in page.text for each in (first, second))
    marks = [each["marks"] for each in page.context["overlaid"]]
    assert marks == [[], [{"step": 3, "text": f"run (#{second.pk}): steps: 3 → 5"}]]
