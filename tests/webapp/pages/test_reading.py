from rollouts.types import Call
from webapp.trajectories.models import Rollout
from webapp.trajectories.reading import Request, opening_question, traces_of, turns_of


def test_an_agents_messages_read_as_text_with_their_tools():
    call = {"id": "call_1", "function": {"name": "bash", "arguments": '{"command": "ls\\npwd"}'}}
    asked, calling, result = turns_of(
        [
            {
                "role": "user",
                "content": [{"type": "text", "text": "Look"}, {"type": "text", "text": "around"}],
            },
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call, {"arguments": "{oops"}]},
            {"role": "tool", "tool_call_id": "call_1", "content": "a.txt"},
        ]
    )
    assert (asked.text, calling.thinking, result.name) == ("Look\naround", "Hm.", "bash")
    assert calling.requests == [
        Request("call_1", "bash", [("command", "ls\npwd")]),
        Request("", "", [("", "{oops")]),
    ]


def test_a_side_call_is_a_trace_that_is_not_trained(browser, played_run):
    rollout = Rollout.objects.earliest("pk")
    main, side = traces_of(rollout)
    assert [turn.note for turn in main.turns] == ["", "call 1", "", "call 2"]
    assert (main.is_trained, side.is_trained) == (True, False)
    Rollout.objects.update(info={"verify": {"stdout": "<b>one</b>\ntwo"}}, retries=2)
    page = browser.get(f"/rollouts/{rollout.pk}/").text
    assert all(
        text in page for text in ("Not trained", "verify.stdout", "&lt;/b&gt;\ntwo", "after 2 retries")
    )


def test_a_group_is_headed_by_its_task_and_not_by_a_side_call_or_a_later_turn():
    def call(question, trained=True):
        return Call([1], [2], [0.0], [0], trained=trained, messages=[{"role": "user", "content": question}])

    calls = [call("Write a title.", trained=False), call("Guess my number."), call("Lower.")]
    assert opening_question(calls, calls[-1].messages) == "Guess my number."
