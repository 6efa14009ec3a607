from hypothesis import given
from hypothesis import strategies as st

from rollouts.collection.collector import Plan
from trainer.sampling.group_selection import choose
from trainer.store.base import Pending


@given(st.integers(1, 4), st.integers(0, 4), st.randoms(use_true_random=False))
def test_in_any_order_of_arrival_no_group_is_too_old_and_none_is_lost(count, staleness, chance):
    plan = Plan(count, 2, staleness, total_steps=8, seed=0, shuffle=False)
    admitted, finished, version, next_id, replaced = {}, set(), 0, 0, 0
    while version < 8:
        while next_id - replaced < plan.limit(version):
            admitted[next_id], next_id = version, next_id + 1
        chosen = choose(
            [Pending(id_, at, id_ in finished) for id_, at in admitted.items()], version, count, staleness
        )
        if chosen is None:
            finished.add(
                chance.choice([id_ for id_ in admitted if id_ not in finished])
            )  # Raises on a deadlock.
        elif replaced < 5 and chance.random() < 0.2:
            del admitted[chance.choice(chosen)]
            replaced += 1
        else:
            assert all(version - admitted.pop(id_) <= staleness for id_ in chosen)
            version += 1
    assert not admitted


def test_a_slow_group_is_passed_over_only_while_it_has_time():
    pending = [Pending(0, 0, False), Pending(1, 0, True)]
    assert choose(pending, version=0, count=1, max_staleness=1) == [1]
    assert choose([pending[0], Pending(2, 1, True)], version=1, count=1, max_staleness=1) is None
