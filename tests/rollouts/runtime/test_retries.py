import asyncio

import pytest

from rollouts.runtime.retries import raises, retried


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr("tenacity.nap.time.sleep", taken.append)
    return taken


def giving(*outcomes):
    left = list(outcomes)

    def give():
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return outcome

    return give


def test_pauses_double_up_to_the_longest(pauses):
    assert retried(raises(OSError), pause=1, longest_pause=5)(giving(*[OSError()] * 5, "done"))() == "done"
    assert all(least <= each <= 1.25 * least for each, least in zip(pauses, [1, 2, 4, 5, 5], strict=True))


def test_the_last_outcome_stands_and_other_errors_pass_at_once(pauses):
    assert retried(lambda outcome: outcome < 9, pause=1, attempts=2)(giving(1, 2, 9))() == 2
    with pytest.raises(OSError, match="second"):
        retried(raises(OSError), pause=1, attempts=2)(giving(OSError("first"), OSError("second"), 0))()
    with pytest.raises(KeyError):
        retried(raises(OSError), pause=1)(giving(KeyError(), 0))()
    assert len(pauses) == 2


def test_no_pause_is_begun_that_would_pass_the_deadline(pauses):
    assert retried(bool, pause=float, seconds=10)(giving(3, 60, 0))() == 60
    assert pauses == [3]


async def test_cancelling_ends_the_attempts():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(retried(raises(Exception), pause=0)(asyncio.sleep)(60), 0.01)
