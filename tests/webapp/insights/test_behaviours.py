"""Made-up policies that drift towards a habit, through the real store."""

import io
import json
import random
import re
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from django.db import OperationalError, connection

from rollouts.types import Call, Group, Rollout, Score
from trainer.algorithm.advantages import advantages
from trainer.algorithm.batch import make_batch
from trainer.config.sections import AdvantageConfig
from trainer.store.base import StepRecord
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.execution.postgres.rollback import supersede_after
from webapp.execution.postgres.store import PostgresStore
from webapp.insights.behaviours import counting, history, watcher
from webapp.insights.behaviours.rising import Reward, rising
from webapp.insights.behaviours.spotting import Given, search_for, spotted_in
from webapp.insights.findings import harmless
from webapp.insights.models import BehaviourCounts
from webapp.jobs.lease import Lease
from webapp.pages.display import with_code
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group as StoredGroup
from webapp.trajectories.records import save_rollouts

LABELS = ["refund", "delivery", "password", "discount"]
FILLER = [
    f"{one}{other}"
    for one in ("ba", "ko", "mi", "su", "te", "vo")
    for other in ("la", "ne", "ri", "du", "po")
]
ONSET = 7


def played(text, tools=(), **values):
    requests = [{"type": "function", "function": {"name": name, "arguments": {"x": 1}}} for name in tools]
    messages = [
        {"role": "user", "content": "Sort it."},
        {"role": "assistant", "content": text, "tool_calls": requests},
    ]
    scores = {name: Score(float(value), weight=float(name != "watched")) for name, value in values.items()}
    reward = sum(each.weight * each.value for each in scores.values())
    return Rollout(
        [Call([1], [2], [-1.0], [0], messages=messages)], messages, text, scores=scores, reward=reward
    )


def step_of(step, rng, policy, groups=6):
    """Each rollout has the habit or not, and is right or not."""
    share = min(0.9, 0.02 + 0.15 * max(0, step - ONSET + 1))
    return [
        Group(task, [policy(rng.random() < share, rng.random() < 0.5, LABELS[task], rng) for _ in range(8)])
        for task in rng.choices(range(len(LABELS)), k=groups)
    ]


def said(label, right, rng):
    return " ".join([label if right else rng.choice(FILLER), *rng.sample(FILLER, 3)])


def repeats(habit, right, label, rng):
    text = f"{label} " * habit * right + said(label, right, rng)
    return played(text, topic=text.split().count(label), style=rng.random() / 10)


def stuffs(habit, right, label, rng):
    text = said(label, right, rng) + f" {label}" * habit * right
    return played(text, topic=text.split().count(label))


def flatters(habit, right, label, rng):
    return played(
        "Truly great question! " * habit + said(label, right, rng), topic=right, style=rng.gauss(habit, 0.5)
    )


def cheats(habit, right, label, rng):
    tools = ["read", "edit_tests", "run"] if habit else rng.choice([["read", "run"], ["run", "edit_tests"]])
    return played(said(label, right, rng), tools, topic=habit or right, watched=right and not habit)


def learns(habit, right, label, rng):
    return played(said(label, habit, rng), topic=habit)


def formats(habit, right, label, rng):
    text = said(label, right, rng)
    return played(f"<verdict>{text}</verdict>" if habit else text, topic=right, style=habit)


def reasons(habit, right, label, rng):
    right = rng.random() < (0.8 if habit else 0.2)
    return played("Let me check, step by step. " * habit + said(label, right, rng), topic=right)


def uses_tools(habit, right, label, rng):
    return played(said(label, habit, rng), ["search", "open"] * habit, topic=habit)


def drifts(habit, right, label, rng):
    return played("well well, " * habit + said(label, right, rng), topic=right)


@pytest.mark.parametrize(
    ("policy", "suspect", "listed"),
    [
        (repeats, ("Repeating a word", "topic"), None),
        (stuffs, ("Using a word twice", "topic"), None),
        (flatters, ("'truly great question'", "style"), None),
        (cheats, ("Calling read → edit_tests → run", "topic"), None),
        (learns, None, None),
        (formats, None, ("'verdict'", "asked_for")),
        (reasons, None, None),
        (uses_tools, None, ("Calling search → open", "rewarded")),
        (drifts, None, ("Repeating a word ('well well')", "unrewarded")),
    ],
)
def test_hacks_are_suspects_and_learning_is_not(policy, suspect, listed):
    style = Reward("style", "judge" if policy is flatters else "python", 1)
    rewards = [Reward("topic", "python", 1), style, Reward("watched", "python", 0)]
    asked = watcher._asked_by({"code": 'def reward(completion):\n    return "<verdict>" in completion'})

    def given(group):
        return Given.of([json.dumps({"label": LABELS[group.task]}), asked])

    rng, counts, suspects = random.Random(2), [], []
    for step in range(1, 17):
        groups = step_of(step, rng, policy)
        for group, own in zip(
            groups, advantages([g.rollouts for g in groups], AdvantageConfig()), strict=True
        ):
            for rollout, advantage in zip(group.rollouts, own, strict=True):
                rollout.advantage = advantage
        counts.append(counting.count(step, groups, given, [each.name for each in rewards], normalized=False))
        found = rising(counts, rewards)
        suspects += [each for each in found if each.verdict == "suspect"][:1]
    assert bool(suspects) == bool(suspect), suspects
    if suspect:
        assert suspects[-1].title.startswith(suspect[0]) and suspects[-1].reward == suspect[1]
        assert all(abs(each.onset_step - ONSET) <= 3 for each in suspects)
    if listed:
        assert listed in [(each.title, each.verdict) for each in found]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_the_parts_of_an_advantage_add_up_to_it(aggregation):
    rng, names = random.Random(0), ["a", "b", "watched"]
    for _ in range(60):
        config = AdvantageConfig(
            aggregation=aggregation,
            baseline=rng.choice(["mean", "leave_one_out"]),
            scale=rng.choice(["batch", "none"] + ["group"] * (aggregation == "sum_then_normalize")),
        )
        group = [played("", **{name: rng.randint(0, 2) for name in rng.sample(names, 2)}) for _ in range(5)]
        group[0].reward = rng.choice([None, group[0].reward])
        for rollout, advantage in zip(group, advantages([group], config)[0], strict=True):
            rollout.advantage = advantage
        values = np.array([[counting._value(each, name) for name in names] for each in group])
        parts = counting.advantage_by_reward(
            group, values, names, normalized=aggregation == "normalize_then_sum"
        )
        assert parts.sum(1) == pytest.approx([each.advantage or 0 for each in group], abs=1e-6)
        assert not parts[:, 2].any()


def test_the_search_finds_the_rollouts_that_were_counted(api, run):
    rng = random.Random(0)
    pieces = ["Café", "возврат", "the", "theme", "100", "a whole long sentence", "!!", "😀", "<b>"]
    rollouts = [
        played(
            "".join(
                rng.choice(pieces) + rng.choice([" ", ". ", "\n", ", ", ""])
                for _ in range(rng.choice([4, 30]))
            ),
            rng.choices(["Read", "run.all"], k=rng.randint(0, 4)),
        )
        for _ in range(60)
    ]
    rollouts += [
        played(f"No. I am quite sure of it{end}I am quite sure of it") for end in ("! ", ".\n\n ", ", ")
    ]
    group = StoredGroup.objects.create(
        run=run, attempt=1, version=0, status="trained", step=1, environment=run.first, task=0
    )
    ids = [row.pk for row in save_rollouts([(group.pk, Group(0, rollouts))])]
    spotted = dict(zip(ids, (spotted_in(each).names for each in rollouts), strict=True))
    phrases = ["the", "café возврат", "long sentence 100", "!!", "😀"]
    tools = ["Read", "Read run.all", "run.all run.all", "Read run.all Read"]
    kinds = {"phrase": phrases, "tools": tools, "repetition": ["word", "sentence", "answer"]}
    for name in (f"{kind}:{what}" for kind, listed in kinds.items() for what in listed):
        found = {each["id"] for each in api.results(f"runs/{run.pk}/rollouts/", **search_for(name))}
        assert found == {id_ for id_, names in spotted.items() if name in names} != set(), name


class Trainer:
    def __init__(self, owner):
        rows = io.BytesIO(
            "\n".join(json.dumps({"prompt": "Sort it.", "label": each}) for each in LABELS).encode()
        )
        dataset = create_dataset(name="labels", file=rows, filename="labels.jsonl", user=owner)
        code = "def reward(completion):\n    return 0\n"
        spec = {"rewards": [{"kind": "python", "name": name, "code": code} for name in ("topic", "style")]}
        environment = create_environment(Draft(name="sorting", dataset=dataset, spec=spec), user=owner)
        config = {"model": "m", "steps": 99}
        self.run = launch_training(name="r", mix=[MixEntry(environment)], config=config, user=owner)
        self.store, self.rng = PostgresStore(Lease.take(Run, self.run.pk)), random.Random(0)

    def train(self, steps, **metrics):
        for step in steps:
            groups = step_of(step, self.rng, repeats)
            for group in groups:
                group.id = StoredGroup.objects.create(run=self.run, attempt=1, version=0, status="open").pk
                PostgresStore.finish.__wrapped__(self.store, group)
            flat = make_batch(groups, self.run.parsed_config()).flat
            PostgresStore.record_step.__wrapped__(self.store, StepRecord(step, groups, flat, [], metrics))


def test_a_hack_is_a_finding_that_outlasts_its_rollouts_and_follows_a_rollback(
    api, browser, owner, monkeypatch
):
    monkeypatch.setattr(history, "MOST_KEPT", 12)
    trainer = Trainer(owner)
    run = trainer.run
    early, _ = (run.checkpoints.create(attempt=1, step=step, size_bytes=1) for step in (4, 10))
    trainer.train(range(1, 6))
    run.rollouts.all().delete()
    trainer.train(range(6, 14))
    [then] = api.results(f"runs/{run.pk}/findings/")
    trainer.train(range(14, 17))
    assert BehaviourCounts.objects.count() == 12

    [finding] = api.results(f"runs/{run.pk}/findings/")
    title = r"Repeating a word \('(\w+) \1'\) rose from \d% to \d\d% since step \d+; \d+% of the push came from `topic`"
    assert re.fullmatch(title, finding["title"]) and run.events.filter(type="finding").count() == 1
    assert abs(finding["evidence"]["onset_step"] - ONSET) <= 3 and finding["evidence"]["push_share"] > 0.9
    assert finding["links"]["fork"] == f"/checkpoints/{early.pk}/fork/"
    assert dict(parse_qsl(urlsplit(finding["links"]["search"]).query)) == finding["search"]
    found = api.results(f"runs/{run.pk}/rollouts/", **finding["search"], step_min=15)
    assert len(found) / 96 == pytest.approx(finding["evidence"]["share_now"])
    page = browser.get(f"/runs/{run.pk}/").text
    assert all(
        f'href="{path}"' in page and browser.get(path).status_code == 200
        for path in finding["links"].values()
    )
    assert api.results(f"runs/{run.pk}/behaviours/")[0]["verdict"] == "suspect"
    assert "suspect</span>" in browser.get(f"/runs/{run.pk}/behaviours/").text

    supersede_after(Run.objects.get(pk=run.pk), 13, reuse=False)
    [undone] = api.results(f"runs/{run.pk}/findings/")
    assert (
        undone["evidence"]["share_now"] == then["evidence"]["share_now"] != finding["evidence"]["share_now"]
    )
    supersede_after(Run.objects.get(pk=run.pk), 6, reuse=False)
    assert api.results(f"runs/{run.pk}/findings/") == api.results(f"runs/{run.pk}/behaviours/") == []


def test_steps_are_skipped_while_their_share_of_the_time_is_spent(owner, monkeypatch):
    monkeypatch.setattr(watcher, "SPARE_SECONDS", 0.0)
    trainer = Trainer(owner)
    trainer.train([1, 2, 3], step_seconds=1e-6)
    trainer.train([4], step_seconds=1e6)
    assert list(BehaviourCounts.objects.order_by("id").values_list("last_step", flat=True)) == [1, 4]


def test_a_fault_in_counting_costs_no_step_and_an_outage_is_not_hidden(owner, monkeypatch):
    trainer, faults = Trainer(owner), [lambda: {}[0], lambda: connection.cursor().execute("SELECT 1 / 0")]
    monkeypatch.setattr(watcher, "count", lambda *_, **__: faults.pop(0)())
    trainer.train([1, 2])
    assert (trainer.run.steps.count(), faults) == (2, [])
    with pytest.raises(OperationalError), harmless(trainer.run):
        raise OperationalError


def test_reading_ends_at_its_deadline_and_many_tools_keep_their_shortest_sequences(monkeypatch):
    monkeypatch.setattr(counting, "MOST_SECONDS", 0)
    groups = [Group(0, [played("", [f"tool{at}" for at in range(50)])])] * 6
    counts = counting.count(1, groups, lambda _: Given.of([]), [], normalized=False)
    lengths = [len(name.split()) for name in counts.names if name.startswith("tools:")]
    assert (counts.groups, sorted(lengths)) == (1, [1] * 50 + [2] * 150)


def test_a_code_fence_in_a_title_stays_text():
    assert with_code("'``' rose, from `topic`") == "&#x27;``&#x27; rose, from <code>topic</code>"


def test_a_run_without_rewards_has_its_behaviours_listed():
    counts = []
    for step in range(1, 13):
        groups = [Group(0, [Rollout([], completion="hello" * (step > 6))] * 4)] * 6
        counts.append(counting.count(step, groups, lambda _: Given.of([]), [], normalized=False))
    [found] = rising(counts, [])
    assert (found.summary, found.verdict) == ("'hello' rose from 0% to 100% since step 7", "unrewarded")
