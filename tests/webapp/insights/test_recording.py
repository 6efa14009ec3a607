"""Findings and the ledger, as the real store leaves them."""

import random
from collections import Counter

import pytest

from rollouts.types import Call, Group, Rollout
from tests.support.metrics import noisy_step
from tests.support.records import make_environment
from trainer.algorithm.advantages import is_flat
from trainer.algorithm.batch import make_batch
from trainer.metrics.summaries import rollout_metrics
from trainer.store.base import EvalRecord, StepRecord
from webapp.execution.postgres.rollback import supersede_after
from webapp.execution.postgres.store import PostgresStore
from webapp.insights.ledger import ledger_of
from webapp.insights.models import Tally
from webapp.jobs.lease import Lease
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import launch_training
from webapp.trajectories.models import GIVEN_BACK, PENDING
from webapp.workers.release import release

SIZE = 3


class Driver:
    """Calls the store on the test's own connection."""

    def __init__(self, owner, seed=0):
        config = {"model": "m", "steps": 99, "groups_per_step": 2, "group_size": SIZE, "drop_truncated": True}
        self.run = launch_training(
            name="r", mix=[MixEntry(make_environment(owner))], config=config, user=owner
        )
        self.rng, self.step, self.begun = random.Random(seed), 0, 0
        self.start()

    def start(self):
        self.store = PostgresStore(Lease.take(Run, self.run.pk))
        self.open, self.finished, self.replaced = [], [], []

    def call(self, method, *arguments):
        return getattr(PostgresStore, method).__wrapped__(self.store, *arguments)

    def played(self, id_=0, size=SIZE):
        rollouts = [
            Rollout(
                [Call([1], [2], [-1.0], [max(0, self.step - self.rng.randint(0, 1))])],
                reward=self.rng.choice([None, 0.0, 0.0, 1.0]),
                stop_reason=self.rng.choice(["stop", "stop", "length"]),
            )
            for _ in range(size)
        ]
        return Group(0, rollouts, id_)

    def admit(self):
        tickets = self.call("admit", (self.step + 2) * 2, self.step)
        self.open += [ticket.group for ticket in tickets]
        self.begun += SIZE * len(tickets)

    def finish(self):
        for id_ in self.open[:3]:
            self.finished.append(self.played(id_))
            self.call("finish", self.finished[-1])
        del self.open[:3]

    def replace(self):
        if self.finished and is_flat(self.finished[0].rollouts, self.run.parsed_config().advantage):
            self.replaced.append(self.finished.pop(0))
            self.call("replace", [self.replaced[-1].id])

    def train(self, metrics=None):
        if len(self.finished) >= 2:
            groups, self.finished = self.finished[:2], self.finished[2:]
            batch = make_batch(groups, self.run.parsed_config())
            self.step += 1
            self.call("record_step", StepRecord(self.step, groups, batch.flat, self.replaced, metrics or {}))
            self.replaced = []

    def evaluate(self, reward=0.5):
        if not self.run.evaluations.filter(step=self.step).exists():
            record = EvalRecord(self.step, [self.played(size=1)], 1, reward, (reward - 0.05, reward + 0.05))
            self.call("record_evaluation", record)
            self.begun += 1

    def lose(self):
        if self.open:
            self.run.groups.filter(pk=self.open.pop()).update(status="lost")

    def restart(self):
        release(Run.objects.get(pk=self.run.pk), "queued")
        self.start()

    def take_steps(self, count, **changes):
        for _ in range(count):
            self.admit()
            self.finish()
            self.train(noisy_step(self.step + 1, self.rng, **changes))

    def findings_told(self):
        return [event.data for event in self.run.events.filter(type="finding").order_by("seq")]


def fates_in_rows(run):
    """The slow way, from every stored rollout and call."""
    fates = Counter()
    for group in run.groups.prefetch_related("rollouts__calls"):
        if group.status in (*PENDING, *GIVEN_BACK):
            fates[group.status if group.status in GIVEN_BACK else "pending"] += SIZE
            continue
        for rollout in group.rollouts.all():
            (call,) = rollout.calls.all()
            if rollout.reward is None and group.status != "evaluated":
                fates["unscored"] += 1
            elif group.status != "trained":
                fates[group.status] += 1
            elif call.trained:
                fates["trained" if call.versions == [group.step - 1] else "stale"] += 1
            else:
                fates["left_out"] += 1
    return fates


def checked_fates(run):
    ledger = ledger_of(run)
    fates = {entry.fate: entry.rollouts for entry in ledger.entries if entry.rollouts}
    assert (fates, ledger.unaccounted) == (fates_in_rows(run), 0)
    return set(fates)


def test_the_ledger_balances_whatever_happens(owner):
    met = set()
    for seed in range(4):
        driver = Driver(owner, seed)
        actions = ["admit", "finish", "replace", "train"] * 8
        for mishap in ("evaluate", "lose", "restart") * 2:
            actions.insert(driver.rng.randrange(len(actions)), mishap)
        for action in filter(lambda _, rng=driver.rng: rng.random() < 0.85, actions):
            getattr(driver, action)()
            ledger = ledger_of(driver.run)
            assert (ledger.begun, ledger.unaccounted) == (driver.begun, 0), (seed, action)
        met |= checked_fates(driver.run)
        driver.restart()
        supersede_after(Run.objects.get(pk=driver.run.pk), driver.step // 2, reuse=True)
        met |= checked_fates(driver.run)
    assert met == {entry.fate for entry in ledger.entries}


def test_a_ledger_that_does_not_balance_says_so(browser, owner):
    driver = Driver(owner)
    driver.take_steps(1)
    assert "all accounted for" in browser.get(f"/runs/{driver.run.pk}/ledger/").text
    Tally.objects.all().delete()
    assert "6 unaccounted for" in browser.get(f"/runs/{driver.run.pk}/ledger/").text
    assert browser.get(f"/api/v1/runs/{driver.run.pk}/ledger/").json()["unaccounted"] == 6


def test_a_finding_is_told_once_and_clears_and_returns(browser, owner):
    driver = Driver(owner)
    path = f"/runs/{driver.run.pk}"
    driver.take_steps(6, unscored=9, component_errors={"<b>": 9})
    (told,) = driver.findings_told()
    assert (told["kind"], told["step"], told["title"]) == ("unscored", 5, "Many rollouts have no reward")
    assert "28% of 160 rollouts" in told["text"]
    assert "Reward &#x27;&lt;b&gt;&#x27; failed on 54" in browser.get(f"{path}/").text
    assert browser.get(f"/api/v1{path}/health/").json()["correct"]["verdict"] == "Needs a look"

    driver.take_steps(13, unscored=0)
    assert browser.get(f"/api/v1{path}/findings/?active=true").json()["results"] == []
    assert "since cleared" in browser.get(f"{path}/health/").text
    driver.take_steps(3, unscored=32)
    (found,) = browser.get(f"/api/v1{path}/findings/?active=true").json()["results"]
    assert (found["step"], found["last_step"], len(driver.findings_told())) == (5, 22, 1)


def test_falling_held_out_reward_is_found_when_its_evaluation_is_stored(browser, owner):
    driver = Driver(owner)
    driver.evaluate(0.6)
    driver.take_steps(4, reward_mean=0.2)
    driver.take_steps(4, reward_mean=0.9)
    driver.evaluate(0.3)
    assert [(each["kind"], each["step"]) for each in driver.findings_told()] == [("held_out_falls", 8)]
    assert (
        f"before={driver.run.pk}:0&amp;after={driver.run.pk}:8" in browser.get(f"/runs/{driver.run.pk}/").text
    )
    driver.take_steps(1)
    driver.evaluate(0.7)
    assert not driver.run.findings.get().active


def test_metrics_that_overflow_do_not_cost_a_step(owner):
    driver = Driver(owner)
    driver.take_steps(6, flat_share=1.7e308)
    assert driver.run.steps.count() == 6


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (["admit"], "Step 1 waits for rollouts: 0 of 2 groups are ready, with 4 in play."),
        (["admit", "finish"], "The learner is computing step 1, with 1 more groups in play."),
    ],
)
def test_a_running_run_says_what_it_waits_for(browser, owner, actions, expected):
    driver = Driver(owner)
    driver.call("set_phase", "Training")
    for action in actions:
        getattr(driver, action)()
    assert browser.get(f"/api/v1/runs/{driver.run.pk}/health/").json()["moving"]["text"] == expected


def test_a_straggler_and_an_overdue_step_are_named(browser, owner):
    driver = Driver(owner)
    driver.call("set_phase", "Training")
    driver.take_steps(1)
    driver.admit()
    del driver.open[0]
    driver.finish()
    long_ago = driver.run.created_at.replace(year=2001)
    for records in (driver.run.steps, driver.run.events):
        records.update(created_at=long_ago)
    Run.objects.update(attempt_started_at=long_ago)
    moving = browser.get(f"/api/v1/runs/{driver.run.pk}/health/").json()["moving"]
    assert moving["verdict"] == "This step is overdue" and "waits for a slow group" in moving["text"]


def stepped(owner, **fields):
    """A run whose one step has these rollouts alone."""
    driver = Driver(owner)
    groups = [
        Group(0, [Rollout([Call([1], [2], [-1.0], [0])], **fields) for _ in range(4)], ticket.group)
        for ticket in driver.call("admit", 2, 0)
    ]
    for group in groups:
        driver.call("finish", group)
    loaded = driver.call("load", [group.id for group in groups])
    metrics = rollout_metrics([each for group in loaded for each in group.rollouts])
    driver.call("record_step", StepRecord(1, loaded, {group.id for group in loaded}, [], metrics))
    return driver.run.pk


def test_a_crash_is_a_metric_and_a_finding_and_can_be_searched_for(api, browser, owner):
    run = stepped(owner, reward=0.0, crashes={"verifier: KeyError": "KeyError: '<answer>'"})
    assert api.results(f"runs/{run}/metrics/")[0]["crashes"] == {"verifier: KeyError": 8}
    [finding] = api.results(f"runs/{run}/findings/")
    assert "100% of 8 rollouts had this crash: verifier: KeyError" in finding["text"]
    found = api.results(f"runs/{run}/rollouts/", text="verifier: KeyError")
    assert len(found) == 8 and list(api.get(f"rollouts/{found[0]['id']}/").json()["crashes"]) == [
        "verifier: KeyError"
    ]
    assert "KeyError: &#x27;&lt;answer&gt;&#x27;" in browser.get(f"/rollouts/{found[0]['id']}/").text


def test_a_run_that_scores_nothing_is_not_correct_from_its_first_step(api, owner):
    run = stepped(owner, error="Reward 'own' failed. KeyError: 'label'")
    answer = api.get(f"runs/{run}/health/").json()["correct"]
    assert (answer["tone"], answer["verdict"]) == ("bad", "No") and "KeyError: 'label'" in answer["text"]


def test_a_finding_clears_as_soon_as_the_run_has_outgrown_it(api, owner):
    driver = Driver(owner)
    for share in (0.58, 0.62, 0.55, 0.6, 0.5, 0.45, 0.3, 0.2, 0.1, 0.06, 0.05, 0.05, 0.05):
        driver.take_steps(1, stop_reasons={"length": share})
    assert [(each.kind, each.active) for each in driver.run.findings.all()] == [("truncation", False)]
    answer = api.get(f"runs/{driver.run.pk}/health/").json()["correct"]
    assert (answer["verdict"], answer["facts"]["Cut off"]) == ("Nothing amiss", "5.0%, down from 39.6%")
