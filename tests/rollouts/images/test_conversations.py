"""Images on their way from rows, tools and agents to a model with a real processor, and on to rewards."""

import base64
import json

import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollouts import CoppiceError, Policy
from rollouts.collection.demonstrator import Demonstrator
from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Source, open_mixture
from rollouts.engines.base import Sampling
from rollouts.environment import EnvironmentSpec
from rollouts.gateway.server import Gateway
from rollouts.image_tokens import image_spans, plain_ids
from rollouts.images.image import Image
from rollouts.images.references import reference
from rollouts.modeling.loading import chat_format, load_tokenizer
from rollouts.policy import Sampler
from rollouts.prompts.tasks import Tasks
from rollouts.providers.openenv.observations import following, tool_output
from rollouts.providers.openreward import wire
from rollouts.providers.upstream import OpenEnvConfig
from rollouts.remote.wire import for_the_server
from rollouts.schema import parse
from tests.rollouts.gateway.support import calls_of, plain_client
from tests.support.scripted import ScriptedEngine, python_reward, scripted_sampler
from tests.support.vision import noise_image, save_vision_model

CAT, DOG = noise_image(0), noise_image(1, 16, 40)
A, B = reference(CAT.sha256), reference(DOG.sha256)
BARE = base64.b64encode(CAT.data).decode()
SLOT = {"type": "image", "text": None}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def seen(call):
    return [span.sha256 for span in image_spans(call.prompt_ids) if span.row == 0]


class Stored:
    async def images(self, hashes):
        return {each.sha256: each for each in (CAT, DOG) if each.sha256 in hashes}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("model"), "qwen3_vl")
    chat, tokenizer = chat_format(folder, "m"), load_tokenizer(folder, "m")

    class Engine(ScriptedEngine):
        async def generate(self, request):
            call = await super().generate(
                type(request)(**vars(request) | {"prompt_ids": plain_ids(request.prompt_ids)})
            )
            call.prompt_ids = request.prompt_ids
            return call

    return lambda replies: Sampler(Engine(replies, tokenizer), chat, Sampling(max_tokens=200))


def tasks_of(*rows, **spec):
    tasks = Tasks("rows", rows, parse(EnvironmentSpec, spec), Stored())
    tasks.spec.check_columns(tasks.columns, "rows")
    tasks.check()
    return tasks


async def played(tasks, sampler, size=1, *, demonstrated=False):
    notices = []

    async def notify(notice):
        notices.append(notice)

    async with open_mixture([Source("test", tasks.spec, tasks)], notify) as mixture:
        mixture.check_against(sampler.chat)
        runner = mixture.members[0].runner
        player = Demonstrator(runner, sampler.chat) if demonstrated else runner
        return (await player.play(tasks, 0, Round(sampler, size, step=0), seed=0)).rollouts, notices


@pytest.mark.parametrize(
    ("prompt", "row", "content"),
    [
        (
            {"user": "{{ q }}", "images": ["p", "n.all"]},
            {"q": "?", "p": A, "n": {"all": [B]}},
            [A, B, text("?")],
        ),
        (
            {"user": "Is {{ p }} {{ 'like' | upper }} {{ r }}", "images": ["r"]},
            {"p": A, "r": DOG.url},
            [text("Is "), A, text(" LIKE "), B],
        ),
        ({"images": ["p"]}, {"prompt": "<image>?", "p": json.dumps([CAT.url])}, [A, text("<image>?")]),
        ({"system": "Look.", "images": ["p"]}, {"p": A}, [A]),
        (
            None,
            {"messages": user(text("?"), {"type": "image_url", "image_url": {"url": CAT.url}})},
            [text("?"), A],
        ),
        (None, {"prompt": user(SLOT, text("or"), SLOT), "images": [B, A]}, [B, text("or"), A]),
        (None, {"prompt": json.dumps(user(SLOT)), "image": A}, [A]),
    ],
)
def test_a_rows_images_stand_where_they_were_meant_to(prompt, row, content):
    tasks = tasks_of(row, prompt=prompt)
    assert (tasks[0].messages[-1]["content"], tasks.warnings()) == (content, [])


def test_a_url_that_a_row_holds_as_text_is_written_as_text():
    row = {"icon": CAT.url, "broken": CAT.url[:99]}
    tasks = tasks_of(row, prompt={"user": "{{ icon }} {{ row.broken | length }}"})
    tasks.check_against(scripted_sampler([]).chat)
    assert tasks[0].messages == [{"role": "user", "content": f"{CAT.url} 99"}]
    assert "data: URL as text" in tasks.warnings()[-1]


def test_no_image_of_a_row_is_dropped_in_silence():
    named = {"user": "?", "images": ["p"]}
    for prompt, row, cause in [
        (named, {"q": A}, "no column 'p'"),
        (named, {"p": None}, "No row .* has an image"),
        (named, {"p": "https://example.invalid/cat.png"}, "Task 0 .* column 'p' .* never fetched"),
        (None, {"prompt": user(SLOT), "images": [A, B]}, "1 empty image part.*2 image"),
        (
            None,
            {"prompt": user({"type": "image_url", "image_url": {"url": CAT.url[:402]}})},
            "Task 0 .* broken",
        ),
    ]:
        with pytest.raises(CoppiceError, match=cause):
            tasks_of(row, prompt=prompt)
    unshown, lacking = tasks_of({"p": A, "other": B}, {"p": None}, prompt=named).warnings()
    assert "Column 'other'" in unshown and "1 of the 2 tasks" in lacking
    assert not tasks_of({"p": A, "other": B}, prompt=named, hidden_columns=["other"]).warnings()
    with pytest.raises(CoppiceError, match="reads only text"):
        tasks_of({"p": A}, prompt=named).check_against(scripted_sampler([]).chat)


CAMERA = """
class Camera:
    def reset(self, p):
        self.picture = p.open()
        return ["Here:", self.picture.rotate(180)]

    def zoom(self, side: int):
        return {"side": side, "crop": self.picture.crop((0, 0, side, side))}

    def broken(self):
        return b"\\x89PNG\\r\\n\\x1a\\n"
"""
READS_TEXT_AND_PIXELS = """
def reward(messages, task, rollout):
    assert messages[0]["content"].lower() == "what?\\n\\nhere:" and task["p"].startswith("data:image/png;base64,")
    assert rollout.state["picture"].open().tobytes() == task["p"].open().tobytes()
    return messages[2]["images"][0].open().width
"""
CALLS = '<tool_call>{"name": "zoom", "arguments": {"side": 12}}</tool_call><tool_call>{"name": "broken"}</tool_call>'


async def test_tools_return_images_and_rewards_read_them(seeing):
    spec = {"provider": {"kind": "tools", "code": CAMERA}, "prompt": {"user": "What?"}}
    tasks = tasks_of({"p": A}, **spec, rewards=[python_reward(READS_TEXT_AND_PIXELS)])
    [rollout], notices = await played(tasks, seeing([CALLS, "a cat"]))
    turned, crop = (
        Image.from_pillow(each) for each in (CAT.open().rotate(180), CAT.open().crop((0, 0, 12, 12)))
    )
    assert (rollout.error, rollout.reward, notices) == (None, 12, [])
    assert [seen(call) for call in rollout.calls] == [[turned.sha256], [turned.sha256, crop.sha256]]
    assert rollout.messages[2]["content"] == [
        text('{"side": 12, "crop": "'),
        reference(crop.sha256),
        text('"}'),
    ]
    assert rollout.calls[1].parent == 0 and "The image is broken" in rollout.messages[3]["content"]
    assert rollout.info["state"]["picture"] == A

    [rollout], [notice] = await played(tasks_of({"p": A}, **spec), scripted_sampler([CALLS, "no idea"]))
    assert (
        rollout.messages[0]["content"] == "What?\n\nHere:\n[image left out]" and "reads only text" in notice
    )


AGENT = """
import json, os, urllib.request
task, messages = json.load(open("task.json")), json.load(open(os.environ["COPPICE_MESSAGES_FILE"]))
assert messages[0]["content"][0]["image_url"]["url"] == task["p"]
if task["forgets"]:
    messages = [{"role": "user", "content": open(os.environ["COPPICE_PROMPT_FILE"]).read()}]
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, json.dumps({"messages": messages}).encode(), key))
"""


@pytest.mark.parametrize("forgets", [False, True])
async def test_an_agent_is_given_data_urls_and_is_watched_for_dropping_them(seeing, forgets):
    provider = {"kind": "command", "command": ["python", "agent.py"], "files": {"agent.py": AGENT}}
    tasks = tasks_of({"p": A, "forgets": forgets}, provider=provider, prompt={"user": "?", "images": ["p"]})
    [rollout], notices = await played(tasks, seeing(["a cat"]))
    assert seen(rollout.calls[0]) == [CAT.sha256] * (not forgets)
    assert any("sent none of the prompt's" in each for each in notices) == forgets


async def test_each_dialect_takes_images_from_the_user_and_from_tools(seeing, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    look, function = (
        '<tool_call>{"name": "look"}</tool_call>',
        {"name": "look", "parameters": {"type": "object"}},
    )

    async def completions(client):
        parts = [[{"type": "image_url", "image_url": {"url": each.url}}] for each in (CAT, DOG)]
        messages, options = (
            user(*parts[0], text("?")),
            {"model": "m", "tools": [{"type": "function", "function": function}]},
        )
        reply = (await client.chat.completions.create(messages=messages, **options)).choices[0].message
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": parts[1]}]
        last = await client.chat.completions.create(
            messages=messages, **options, extra_body={"return_token_ids": True}
        )
        assert min(last.prompt_token_ids) >= 0

    async def responses(client):
        parts = [[{"type": "input_image", "image_url": each.url}] for each in (CAT, DOG)]
        options = {"model": "m", "tools": [{"type": "function", **function}]}
        first = await client.responses.create(input=user(*parts[0], text("?")), **options)
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": parts[1]}
        await client.responses.create(input=[result], previous_response_id=first.id, **options)

    async def messages(client):
        parts = [
            [{"type": "image", "source": {"type": "base64", "data": each.url.partition(",")[2]}}]
            for each in (CAT, DOG)
        ]
        said, options = (
            user(*parts[0], text("?")),
            {"model": "m", "tools": [{"name": "look", "input_schema": {}}]},
        )
        counted = await client.messages.count_tokens(messages=said, **options)
        reply = await client.messages.create(messages=said, max_tokens=9, **options)
        assert counted.input_tokens == reply.usage.input_tokens
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": parts[1]}
        said += [{"role": "assistant", "content": reply.content}, *user(result)]
        await client.messages.create(messages=said, max_tokens=9, **options)

    async with Gateway() as gateway:
        for kind, converse in [
            (openai.AsyncOpenAI, completions),
            (openai.AsyncOpenAI, responses),
            (anthropic.AsyncAnthropic, messages),
        ]:
            async with (
                gateway.access(Policy(seeing([look, "a dog"]), 0)) as access,
                kind(base_url=access.url, api_key=access.key, max_retries=0) as client,
            ):
                await converse(client)
                first, second = calls_of(access)
                assert (seen(first), seen(second), second.parent) == (
                    [CAT.sha256],
                    [CAT.sha256, DOG.sha256],
                    0,
                )

        image = {"type": "image_url", "image_url": {"url": CAT.url}}
        for sampler, said, cause in [
            (
                seeing([]),
                user({"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}),
                "content[0]: An image must be",
            ),
            (seeing([]), user(A), "named only by its hash"),
            (seeing([]), user(*[image] * 257), "257 images"),
            (seeing([]), [{"role": "assistant", "content": [image]}, *user(text("?"))], "Only text"),
            (scripted_sampler([]), user(image), "cannot be shown images"),
        ]:
            async with gateway.access(Policy(sampler, 0)) as access, plain_client() as http:
                key = {"x-api-key": access.key}
                refused = await http.post(
                    f"{access.url}/chat/completions", json={"messages": said}, headers=key
                )
                assert refused.status_code == 400 and cause in refused.text


def test_observations_hold_images_in_every_usual_form(seeing):
    policy, config = Policy(seeing([]), 0), OpenEnvConfig(url="http://server", max_result_chars=20)
    pixels = [[list(CAT.open().getpixel((x, y))) for x in range(CAT.width)] for y in range(CAT.height)]
    for screenshot in (CAT.url, BARE, pixels):
        observation = {"screenshot": screenshot, "page": "long" * 9}
        [shown] = following(config, observation, policy)
        assert shown["content"] == [text("screenshot: "), A, text("page: lo\n[cut after 8 characters]")]
    assert following(config, {"board": [[[0, 1, 2]]]}, policy)[0]["content"] == "[[[0, 1, 2]]]"
    blocks = [text("Done."), {"type": "image", "data": BARE, "mimeType": "image/png"}]
    assert tool_output({"result": {"content": blocks}}, policy) == [text("Done."), A]
    assert wire.content_of(wire.BLOCKS.validate_python(blocks), True) == [text("Done."), A]


async def test_judges_are_shown_each_image_once(seeing):
    asked = []

    async def judge(request):
        asked.append((await request.json())["messages"])
        return web.json_response({"choices": [{"message": {"content": "Score: 5"}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", judge)
    async with TestServer(app) as server:
        reward = {"url": str(server.make_url("/v1")), "model": "big", "rubric": "Is it like {{ right }}?"}
        for settings in ({"kind": "judge"}, {"kind": "group_judge"}, {"kind": "judge", "show_images": False}):
            spec = {
                "prompt": {"user": "?", "images": ["p"]},
                "rewards": [reward | settings],
                "hidden_columns": ["right"],
            }
            await played(tasks_of({"p": A, "right": B}, **spec), seeing(["cat", "dog"]), size=2)
            system, question = (each["content"] for each in asked.pop())
            assert system.endswith("Is it like [image 1]?")
            if "show_images" in settings:
                assert "[image 2]" in question and "base64" not in question
            else:
                assert [each["image_url"]["url"] for each in question if "image_url" in each] == [
                    DOG.url,
                    CAT.url,
                ]
                assert question[2] == text("[image 2]") and '"label": "[image 2]"' in question[-1]["text"]


async def test_demonstrations_have_their_images(seeing):
    turns = [
        *user(SLOT),
        {"role": "assistant", "content": "cat"},
        *user(SLOT),
        {"role": "assistant", "content": "dog"},
    ]
    [rollout], _ = await played(
        tasks_of({"messages": turns, "images": [A, B]}), seeing([]), demonstrated=True
    )
    assert [list(call.images) for call in rollout.calls] == [[CAT.sha256], [CAT.sha256, DOG.sha256]]
    tasks = tasks_of(
        {"p": B, "label": "dog"}, prompt={"user": "?", "images": ["p"], "assistant": "{{ label }}"}
    )
    [rollout], _ = await played(tasks, seeing([]), demonstrated=True)
    assert (seen(rollout.calls[0]), rollout.completion) == ([DOG.sha256], "dog")

    # A remote model's API takes no image from a tool.
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [
        {"role": "tool", "name": "a", "content": rollout.messages[0]["content"]},
        {"role": "tool", "content": "b"},
    ]
    sent = for_the_server([{"role": "assistant", "tool_calls": calls}, *results])
    assert [each["role"] for each in sent] == ["assistant", "tool", "tool", "user"]
    assert sent[-1]["content"] == [{"type": "image_url", "image_url": {"url": DOG.url}}]
