"""The `openenv` provider against real OpenEnv servers, with a scripted engine."""

import asyncio
import re

import pytest

from rollouts.errors import CoppiceError
from rollouts.providers.base import Resources
from rollouts.providers.upstream import OpenEnvConfig
from tests.support.scripted import play, python_reward, scripted_sampler
from tests.upstream.environments import free_port
from tests.upstream.openenv_support import EXAMPLES, SERVERS, openenv_python, openenv_serving, tool_call

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
OVER_A_SERVER = """
from openenv.core.env_server.mcp_types import Tool
from openenv.core.generic_client import GenericEnvClient
from openenv.core.harness import StepEnvSessionAdapter

class factory:
    def __init__(self, url):
        self.url = url

    def create(self, task, seed, episode_id):
        return StepEnvSessionAdapter(
            GenericEnvClient(base_url=self.url),
            seed=seed,
            tool_specs=[Tool(name="say", description="Say it.", input_schema={"type": "object"})],
            action_builder=lambda name, arguments: arguments,
            initial_messages_builder=lambda first, _: [{"role": "user", "content": first.observation["text"]}],
        )
"""


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with openenv_serving(SERVERS, port, port, "--impatient"):
        yield f"http://127.0.0.1:{port}"


async def episode(address, replies, *, spec=None, **settings):
    provider = {"kind": "openenv", "url": address, **settings}
    (rollout,) = await play(
        replies, size=1, provider=provider, **{"prompt": None, "retries": 0, **(spec or {})}
    )
    return rollout


def opened(address, **settings):
    async def ignore(_):
        pass

    return OpenEnvConfig(url=address, **settings).open(Resources(None, {}, ignore))


def contents(rollout, role):
    return [message["content"] for message in rollout.messages if message["role"] == role]


@pytest.mark.parametrize(("how", "reward"), [("sum", 5), ("last", 3)])
async def test_replies_are_actions_and_observations_are_messages(url, how, reward):
    rollout = await episode(f"{url}/echo", ["red", "green"], reward=how)
    assert contents(rollout, "user") == ["name a colour", "heard 1", "heard 2"]
    assert (rollout.reward, rollout.stop_reason, rollout.completion) == (reward, "stop", "green")
    assert rollout.info["rewards"] == [2, 3] and rollout.calls[1].parent == 0


async def test_reset_gets_the_visible_row_and_the_groups_seed(url):
    provider = {"kind": "openenv", "url": f"{url}/echo", "reset": {"level": 1, "size": 1}}
    row = {"size": 2, "answer": "x"}
    rollouts = await play(lambda _: "red", size=3, row=row, provider=provider, hidden_columns=["answer"])
    state = {"episode_id": None, "step_count": 2, "seed": 0, "arguments": {"level": 1, "size": 2}}
    assert [rollout.info["state"] for rollout in rollouts] == [state] * 3
    assert contents(rollouts[0], "user")[0] == "hello\n\nname a colour"
    rollout = await episode(f"{url}/echo", ["a", "b"], spec={"row": {"seed": "41"}})
    assert rollout.info["state"]["seed"] == 41


async def test_rejected_json_actions_are_told_and_scored(url):
    moves = ["go", '{"direction": "up", "squares": 1}', 'So: {"direction": "right", "squares": 3}']
    rollout = await episode(f"{url}/walk", moves)
    assert '"squares"' in contents(rollout, "system")[0]
    assert contents(rollout, "user") == [
        "position: 0\ngoal: 3",
        "Error: the reply holds no valid JSON object.",
        "Error: direction: Input should be 'left' or 'right'",
        "position: 3\ngoal: 3",
    ]
    assert rollout.reward == 1


async def test_an_action_that_its_own_validator_refuses_is_scored(url):
    rollout = await episode(
        f"{url}/walk", ['{"direction": "left", "squares": -1}'], default_reward=-1, max_turns=1
    )
    assert (rollout.reward, rollout.error) == (-1, None)
    assert contents(rollout, "user")[-1].startswith("Error:")


async def test_a_step_that_raises_is_told_or_else_retried(url):
    told = await episode(f"{url}/echo", ["raise"], max_turns=1)
    assert (told.reward, told.stop_reason, told.messages[-1]["content"]) == (
        0,
        "max_turns",
        "Error: illegal move",
    )
    retried = await episode(f"{url}/echo", ["raise", "a", "b"], on_exception="retry", spec={"retries": 1})
    assert (retried.reward, retried.retries) == (3, 1)


async def test_a_step_that_times_out_ends_the_rollout_unscored(url):
    rollout = await episode(f"{url}/echo", ["red", "hang", "red"], timeout=1.5)
    assert (rollout.reward, rollout.stop_reason, len(rollout.calls)) == (None, "error", 2)
    assert "did not answer 'step' within 1.5 s" in rollout.error


async def test_the_session_outlasts_a_slow_reply(url):
    sampler = scripted_sampler(lambda _: "red")
    generate = sampler.engine.generate

    async def slowly(request):
        await asyncio.sleep(5)
        return await generate(request)

    sampler.engine.generate = slowly
    rollout = await episode(f"{url}/echo", [], max_turns=1, spec={"sampler": sampler})
    assert (rollout.reward, rollout.error) == (2, None)


async def test_a_capacity_of_one_is_waited_for(url):
    notices = []
    provider = {"kind": "openenv", "url": f"{url}/narrow"}
    rollouts = await play(lambda _: "red", size=24, provider=provider, retries=0, notices=notices)
    assert [rollout.reward for rollout in rollouts] == [4] * 24
    assert len(notices) == 1 and "capacity is 1" in notices[0]


async def test_the_wait_for_another_clients_session_has_a_deadline(url):
    async with opened(f"{url}/narrow") as other, other._client.episode({}, 10):
        rollout = await episode(f"{url}/narrow", [], capacity_timeout=0.3)
    assert rollout.reward is None and "no free session for 0.3 s" in rollout.error


async def test_mcp_tools_are_offered_and_their_rewards_counted(url):
    replies = [tool_call("add", amount=2), tool_call("add", amount=3) + tool_call("add", amount=100)]
    total = python_reward("def reward(rollout):\n    return rollout.state['total']", weight=10)
    rollout = await episode(
        f"{url}/counter", replies, observation_template="{{ metadata.task }}", spec={"rewards": [total]}
    )
    assert contents(rollout, "user") == ["Reach 5."] and contents(rollout, "tool") == ["total 2", "total 5"]
    assert (rollout.scores["environment"].value, rollout.reward) == (1.25, 51.25)


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (tool_call("add", amount=13), "unlucky"),
        (tool_call("add", amount="many"), "valid integer"),
        (tool_call("subtract"), "subtract"),
        ("<tool_call>{]</tool_call>", "JSON"),
    ],
)
async def test_mistakes_with_mcp_tools_are_told_and_scored(url, reply, told):
    rollout = await episode(f"{url}/counter", [reply, "sorry"], spec={"row": {"prompt": "Reach 5."}})
    (result,) = contents(rollout, "tool")
    assert result.startswith("Error:") and told in result
    assert (rollout.reward, contents(rollout, "user")) == (0, ["Reach 5."])


async def test_an_mcp_tool_that_times_out_is_no_zero(url):
    rollout = await episode(f"{url}/counter", [tool_call("slow")], spec={"prompt": {"user": "Go."}})
    assert rollout.reward is None and "'slow' failed: timeout" in rollout.error


async def test_the_connection_test_says_what_it_found(url):
    async with opened(f"{url}/echo") as echo, opened(f"{url}/counter") as counter:
        assert "the action's 'text'. It begins with: name a colour" in await echo.check()
        assert "Its tools are: add, slow." in await counter.check()
    with pytest.raises(CoppiceError, match=r"no field 'word'\. Its fields are: text"):
        await opened(f"{url}/echo", action_field="word").__aenter__()


async def test_the_servers_splits_are_tasks(url):
    async with opened(f"{url}/echo", split="train", eval_split="test", held_out_tasks=2) as provider:
        assert await provider.tasks(held_out=False) == [{"split": "train", "index": at} for at in range(3)]
        assert await provider.tasks(held_out=True) == [{"split": "test", "index": at} for at in (0, 5)]


async def test_a_session_factory_over_openenvs_own_client_waits_for_capacity(url):
    provider = {"kind": "openenv_harness", "python": str(openenv_python()), "code": OVER_A_SERVER}
    provider["factory_options"] = {"url": f"{url}/narrow"}
    rollouts = await play(lambda _: tool_call("say", text="green"), size=4, provider=provider, retries=0)
    assert [(rollout.reward, rollout.error, len(rollout.calls)) for rollout in rollouts] == [(3, None, 2)] * 4


async def test_the_calculator_example_pays_for_the_call_and_for_the_answer():
    def solver(symbol):
        def reply(prompt):
            last = prompt.rpartition("user\n")[2]
            numbers = re.findall(r"\d+", last)
            return f"It is {numbers[0]}." if "Result" in last else f"calc({symbol.join(numbers)})"

        return reply

    port = free_port()
    with openenv_serving(EXAMPLES / "openenv" / "server.py", port, "--port", port):
        scripts = [*map(solver, "+-*"), lambda _: "No idea."]
        rewards = [(await episode(f"http://127.0.0.1:{port}", script)).reward for script in scripts]
    assert sorted(rewards) == [0, 0.1, 0.1, 1]
