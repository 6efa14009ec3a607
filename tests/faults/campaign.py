"""Strikes runs with faults, several to a run, and checks each run at its end.

The seed fixes the faults, their order and their delays. It cannot fix where the processes are at those moments.
"""

import contextlib
import random
import shutil
import time
from dataclasses import dataclass

from tests.faults.kinds import KINDS, NEED_A_PERSON
from tests.faults.stack import Stack
from tests.faults.victim import REWARD, STEPS, Missed, Victim

FAULTS_PER_RUN = 5
LAST_STEP_TO_STRIKE = STEPS - 10
TRIES = 4


@dataclass(frozen=True)
class Blow:
    kind: str
    run: int
    was_resumed_by_hand: bool
    attempts: int
    """How many further attempts the run took."""
    seconds: float
    """From the fault until the run had made three more steps."""


def deal(count, seed, kinds):
    """Every kind comes once before any comes again."""
    chance, dealt = random.Random(seed), []
    while len(dealt) < count:
        dealt += chance.sample(kinds, len(kinds))
    return dealt[:count]


def campaign(stack, model, kinds, seed):
    """Yields each fault once its run has ended and passed its checks."""
    chance, waiting, misses = random.Random(seed), list(kinds), 0
    rewards = [{"kind": "python", "name": "vowels", "code": REWARD}, stack.judge.reward]
    environment = stack.create_environment(rewards=rewards)
    model = shutil.copytree(model, stack.home.parent / "base")  # A fault changes it.
    while waiting:
        hand, blows = waiting[:FAULTS_PER_RUN], []
        separate = "collector killed" in hand or chance.random() < 0.2
        run = Victim(stack, environment, model, chance.randrange(1000), separate=separate)
        try:
            run.wait_for_steps(1)
            with contextlib.suppress(Missed):
                for kind in hand:
                    blows.append(_strike(run, kind, chance))
            run.check_ending()
        except Exception as error:
            error.add_note(f"Seed {seed}, run {run.id} (separate: {separate}), {len(blows)} done of {hand}")
            error.add_note(stack.evidence(run.id))
            raise
        misses = 0 if blows else misses + 1
        assert misses < TRIES, f"{TRIES} runs ended before the fault '{hand[0]}' could strike."
        del waiting[: len(blows)]
        yield from blows
    stack.shut_down()


def survive(folder, model, kinds, seed):
    """Each of these once, with leases that a busy machine can keep. Returns those that were survived."""
    with Stack(folder, lease_seconds=15) as stack:
        return [blow.kind for blow in campaign(stack, model, deal(len(kinds), seed, list(kinds)), seed)]


def _strike(run, kind, chance):
    time.sleep(chance.uniform(0, 0.7))
    before, began = run.state, time.monotonic()
    if before.step > LAST_STEP_TO_STRIKE:
        raise Missed
    KINDS[kind](run, chance)
    with contextlib.suppress(Missed):
        run.wait_for_steps(3)  # More than the groups that were ready could feed.
    return Blow(
        kind, run.id, kind in NEED_A_PERSON, run.state.attempt - before.attempt, time.monotonic() - began
    )
