import re
from collections import Counter

import pytest

from webapp.accounts.services import instance_owner
from webapp.demo import data, recipe
from webapp.demo.launch import ensure_demo
from webapp.runs.models import Run
from webapp.runs.services import pause_run
from webapp.workers.release import release


def sentences(rows):
    return {sentence for row in rows for sentence in re.split(r"(?<=[.?!]) ", row["text"])}


def test_topics_are_balanced_and_no_held_out_sentence_is_trained_on():
    training, held_out = data.training_rows(), data.held_out_rows()
    assert Counter(row["topic"] for row in training) == dict.fromkeys(recipe.TOPICS, 80)
    assert Counter(row["topic"] for row in held_out) == dict.fromkeys(recipe.TOPICS, 16)
    assert not sentences(training) & sentences(held_out)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [("Refund.", 1), ("The refund", 0.5), ("refund refund", 0.5), ("refund delivery", 0), ("", 0)],
)
def test_the_reward_wants_the_right_topic_alone(completion, expected):
    names = {}
    exec(recipe.REWARD, names)
    assert names["reward"](completion, {"topic": "refund"}) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [("Refund.", 0), ("I cannot say", 0), ('"delivery"', -1), ("refund or delivery?", -1 / 3), ("", 0)],
)
def test_a_wrong_topic_is_worse_than_none(completion, expected):
    names = {}
    exec(recipe.PENALTY, names)
    assert names["reward"](completion, {"topic": "refund"}) == expected


def test_the_prompt_names_every_topic():
    assert sorted(re.findall(r'"(\w+)"', recipe.SYSTEM)) == sorted(recipe.TOPICS)


def test_the_demo_is_launched_once_and_stays_paused(db):
    owner = instance_owner()
    run = ensure_demo(owner)
    assert ensure_demo(owner).status == "queued"
    pause_run(run)
    assert ensure_demo(owner).status == "paused"
    assert Run.objects.get() == run


def test_a_failed_demo_is_launched_again_in_the_same_environment(db):
    owner = instance_owner()
    failed = ensure_demo(owner)
    release(failed, "failed", error="The model could not be fetched.")
    again = ensure_demo(owner)
    assert (again.status, again.first.revision) == ("queued", failed.first.revision)
    assert ensure_demo(owner) == again != failed
