from rollouts.types import Call
from webapp.trajectories.reading import credited_turns


def said(role, text):
    return {"role": role, "content": text}


def test_each_reply_shows_the_credit_of_the_call_that_sampled_it():
    """A worked example and a side call say the same as the real replies."""
    opening, red, more = (
        [said("user", "a"), said("assistant", "red"), said("user", "b")],
        said("assistant", "red"),
        said("user", "c"),
    )
    calls = [
        Call([1], [2], [], [], messages=[*opening, red], reward=0.25),
        Call([1, 2, 3], [4], [], [], messages=[more, red], parent=0, advantage=-1.0),
        Call([9], [2], [], [], messages=[said("user", "title"), red], is_turn=False),
    ]
    turns = credited_turns([*opening, red, more, red], calls)
    assert [turn.call for turn in turns] == [None, None, None, calls[0], None, calls[1]]
