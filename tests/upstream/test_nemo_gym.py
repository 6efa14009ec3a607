"""NeMo Gym's real servers. Its launcher is never run, and its Ray lacks what it needs to be imported."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import yaml
from aiohttp import ClientSession

from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.prompts.tasks import Tasks
from rollouts.providers.nemo_gym.fleet import Fleet
from rollouts.providers.nemo_gym.launcher import GUEST, GymLauncher
from rollouts.providers.nemo_gym.plan import make_plan
from rollouts.runtime.processes import TETHER
from rollouts.schema import parse
from tests.support.instance import VOWELS
from tests.support.scripted import scripted_sampler
from tests.support.waiting import is_alive, wait_until
from tests.upstream.environments import free_port, upstream_python
from webapp.local.conda import conda_programs

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

# What these servers import, which is about half of what nemo-gym asks for. Of Ray, only its version is read.
PACKAGES = """
nemo-gym==0.7.0 ray==2.61.0 aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 annotated-doc==0.0.7
annotated-types==0.8.0 anthropic==0.109.2 antlr4-python3-runtime==4.9.3 anyio==4.16.0 attrs==26.1.0
certifi==2026.10.19.post1 charset-normalizer==3.5.3 click==8.5.1 distro==1.9.0 docstring-parser==0.18.0
fastapi==0.168.4 frozenlist==1.8.0 h11==0.16.0 httpcore==1.0.9 httptools==0.9.0 httpx==0.29.0
hydra-core==1.3.8 idna==3.22 itsdangerous==2.2.0 jiter==0.21.0 markdown-it-py==4.4.0 mdurl==0.1.2
multidict==7.3.0 numpy==2.5.5 omegaconf==2.3.1 openai==2.44.0 opentelemetry-api==1.46.2
opentelemetry-exporter-otlp-proto-common==1.46.2 opentelemetry-proto==1.46.2 opentelemetry-sdk==1.46.2
opentelemetry-semantic-conventions==0.67b2 orjson==3.13.0 packaging==26.4 pandas==3.1.2 platformdirs==4.16.0
propcache==0.5.4 protobuf==7.37.1 psutil==7.2.2 pydantic-core==2.50.5 pydantic==2.14.4 pydot==4.0.1
pygments==2.21.1 pyparsing==3.3.4 python-dateutil==4.0.0 pyyaml==6.0.5 requests==2.34.2 rich==15.0.0
scipy==1.18.1 six==1.17.0 sniffio==1.3.1 starlette==1.11.2 tqdm==4.70.2 typing-extensions==4.16.0
typing-inspection==0.4.5 tzdata==2026.6 urllib3==2.8.1 uvicorn==0.58.0 wandb==0.32.0 xxhash==4.1.0
yappi==1.7.6 yarl==1.25.1
"""
EXAMPLE = yaml.safe_load((Path(__file__).parents[2] / "examples/nemo_gym/run.yaml").read_text())
COUNTER = EXAMPLE["environment"]["provider"]["configs"]
AGENT = "example_session_state_mgmt_simple_agent"
RESOURCES = "example_session_state_mgmt_resources_server"
ADD_THREE = [
    '<tool_call>{"name": "increment_counter", "arguments": {"count": 1}}</tool_call>',
    '<tool_call>{"name": "increment_counter", "arguments": {"count": 2}}</tool_call>',
    '<tool_call>{"name": "get_counter_value", "arguments": {}}</tool_call>',
    "It is 6.",
]


@pytest.fixture(scope="module")
def python():
    def base():
        return conda_programs("python", "3.13", "skip the NeMo Gym tests") / "python"

    return str(upstream_python("nemo-gym", "--no-deps", *PACKAGES.split(), base=base))


def add_three(prompt):
    return ADD_THREE[prompt.count("<tool_response>")]


def simple_agent(resources, **settings):
    settings |= {
        "entrypoint": "app.py",
        "resources_server": {"type": "resources_servers", "name": resources},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
    }
    return {"responses_api_agents": {"simple_agent": settings}}


def servers(name=None, under=None):
    found = [each for each in psutil.Process(under).children(recursive=True) if is_alive(each)]
    found = [each for each in found if str(GUEST) in each.cmdline() and str(TETHER) not in each.cmdline()]
    return [each for each in found if name in (None, each.environ().get("NEMO_GYM_CONFIG_PATH"))]


class Gym:
    def __init__(self, member, notices):
        self.member, self.notices = member, notices

    async def play(self, script, size=1, row=None, **sampler):
        """Plays the first task, which asks to add 1 and 2 to a counter that starts at 3."""
        runner = self.member.runner
        tasks = Tasks("tasks", [self.member.tasks.rows[0] | (row or {})], runner.spec)
        return (await runner.play(tasks, 0, Round(scripted_sampler(script, **sampler), size, 1), 0)).rollouts


@asynccontextmanager
async def gym(rows=None, secrets=None, **provider):
    spec, notices = parse(EnvironmentSpec, {"provider": {"kind": "nemo_gym", **provider}, "retries": 1}), []

    async def notify(notice):
        notices.append(notice)

    source = Source("gym", spec, rows and Tasks("rows", rows, spec), secrets=secrets or {})
    async with open_mixture([source], notify) as mixture:
        yield Gym(mixture.members[0], notices)


def assert_one_trace(rollout):
    assert (rollout.reward, rollout.stop_reason, rollout.error) == (1, "stop", None)
    assert [(call.parent, call.trained) for call in rollout.calls] == [(n, True) for n in (None, 0, 1, 2)]
    results = [json.loads(message["content"]) for message in rollout.messages if message["role"] == "tool"]
    assert results == [{"success": True}, {"success": True}, {"count": 6}]


async def test_servers_that_we_start_play_route_and_survive_a_death(python):
    """One test, because starting them is the slow part."""
    async with gym(
        python=python, configs=COUNTER, overrides={"hasty": simple_agent(RESOURCES, max_steps=1)}
    ) as started:
        assert len(started.member.tasks) == 5 and "5 examples are used" in started.notices[-2]
        assert f"{RESOURCES}, {AGENT}, hasty" in await started.member.runner.provider.check()
        listening = [c for each in servers() for c in each.net_connections() if c.status == "LISTEN"]
        assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"] * 3

        # At once, so a session that leaked between them would count too far.
        for rollout in await started.play(add_three, size=4):
            assert_one_trace(rollout)
        (wrong,) = await started.play([ADD_THREE[0], "<tool_call>{</tool_call>", "Done."])
        assert (wrong.reward, wrong.error) == (0, None)
        (hasty,) = await started.play(add_three, row={"agent_ref": {"name": "hasty"}})
        assert (hasty.reward, hasty.stop_reason, len(hasty.calls)) == (0, "max_turns", 1)

        # The counter is right by the time the context runs out, and that is still verified.
        (full,) = await started.play(add_three, context_length=len(rollout.calls[2].prompt_ids))
        assert (full.reward, full.stop_reason, len(full.calls)) == (1, "context_full", 2)

        # Killed just before it verifies. Its successor has never heard of the session, and would say 0.
        victims = servers(RESOURCES)

        def killing(prompt):
            if (reply := add_three(prompt)) == ADD_THREE[-1] and victims:
                victims.pop().kill()
            return reply

        (replayed,) = await started.play(killing)
        assert_one_trace(replayed)
        assert replayed.retries == 1 and f"'{RESOURCES}' died" in started.notices[-1]
        processes = servers()
    assert len(processes) == 3 and not any(map(is_alive, processes))


async def test_running_servers_reach_the_gateway_through_gyms_own_model_server(python, tmp_path, monkeypatch):
    port, key = free_port(), "a-key-that-the-user-chose"
    monkeypatch.setenv("COPPICE_GATEWAY_BIND", f"127.0.0.1:{port}")
    configs = [*COUNTER, "responses_api_models/vllm_model/configs/vllm_model.yaml"]
    config = parse(EnvironmentSpec, {"provider": {"kind": "nemo_gym", "python": python, "configs": configs}})
    launcher = GymLauncher(Path(python), tmp_path, None, {})
    plan = await make_plan(config.provider, launcher, port)
    as_a_user_has_it = yaml.safe_load(plan.config) | {"policy_api_key": key, "observability_enabled": False}
    plan.config = yaml.safe_dump(as_a_user_has_it, sort_keys=False)

    async with ClientSession() as http, Fleet(plan, launcher, http, 300, ignore).running():
        settings = {"url": plan.agent_urls()[AGENT], "gateway_key_secret": "GYM", "idle_timeout": 5}
        async with gym(plan.rows("example"), {"GYM": key}, **settings) as running:
            for rollout in await running.play(add_three, size=2):
                assert_one_trace(rollout)
            (full,) = await running.play(add_three, context_length=len(rollout.calls[1].prompt_ids))
            assert (full.reward, full.stop_reason) == (0, "context_full")

            servers(RESOURCES)[0].suspend()
            (stuck,) = await running.play(add_three)
            assert (stuck.reward, stuck.retries) == (None, 1) and "may be down" in stuck.error


async def ignore(notice):
    pass


OWN_SERVER = """
import os
from nemo_gym import BaseResourcesServerConfig, BaseVerifyRequest, BaseVerifyResponse, SimpleResourcesServer

class Own(SimpleResourcesServer):
    config: BaseResourcesServerConfig
    {declaration}

    async def verify(self, body: BaseVerifyRequest) -> BaseVerifyResponse:
        fault = dict(mask_sample=True, failure_kind="judge_failed") if body.response.output_text == "break" else dict()
        return BaseVerifyResponse(**body.model_dump(), reward=len(os.environ["TOKEN"]), **fault)

print("The token is", os.environ["TOKEN"], "and the home is", os.environ.get("COPPICE_HOME"))
Own.run_webserver()
"""


def own_project(python, folder, declaration):
    """A user's own server and data. Its stand-in for Ray leaves a mark, should anything import it."""
    (folder / "resources_servers/own").mkdir(parents=True)
    (folder / "resources_servers/own/app.py").write_text(OWN_SERVER.format(declaration=declaration))
    (folder / "ray.py").write_text(f"open({str(folder / 'ray-was-imported')!r}, 'w')")
    datasets = []
    for type_ in ("train", "validation"):
        (folder / f"{type_}.jsonl").write_text(json.dumps({"responses_create_params": {"input": type_}}))
        datasets.append({"name": type_, "type": type_, "jsonl_fpath": f"{type_}.jsonl", "license": "MIT"})
    own = {"resources_servers": {"own": {"entrypoint": "app.py", "domain": "other", "datasets": datasets}}}
    (folder / "own.yaml").write_text(yaml.safe_dump({"own": own, "agent": simple_agent("own")}))
    return gym(python=python, directory=str(folder), configs=["own.yaml"], secrets={"TOKEN": "ten-letter"})


async def test_a_users_own_server_gets_the_secrets_and_no_ray(python, tmp_path):
    async with own_project(python, tmp_path, "") as started:
        assert started.member.held_out.rows[0]["responses_create_params"] == {"input": "validation"}
        (scored,) = await started.play(["fine"])
        (masked,) = await started.play(lambda _: "break")
    assert (scored.reward, scored.messages[0]["content"]) == (10, "train")
    assert masked.reward is None and "judge_failed" in masked.error
    assert not (tmp_path / "ray-was-imported").exists()


async def test_a_server_that_needs_ray_is_refused_with_its_log(python, tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path))
    with pytest.raises(CoppiceError, match="'own' did not start") as raised:
        async with own_project(python, tmp_path, "ray_enabled = True"):
            pass
    assert "The token is [secret TOKEN] and the home is None" in str(raised.value)
    assert "It needs Ray" in str(raised.value)
    assert not (tmp_path / "ray-was-imported").exists() and not servers()


def test_the_example_trains_through_the_service_and_outlives_a_server(python, instance, tiny_model):
    environment = EXAMPLE["environment"] | {"rewards": [{"kind": "python", "name": "vowels", "code": VOWELS}]}
    environment["provider"] = environment["provider"] | {"python": python}
    created = instance.post("environments/", name="gym", **environment)["id"]
    run = instance.launch(created, tiny_model, steps=100_000)
    instance.wait_for(run, step=2, seconds=400)
    before = servers(under=instance.process.pid)
    servers(AGENT, instance.process.pid)[0].kill()
    last = instance.get(f"runs/{run}/")["step"] + 4
    instance.wait_for(run, step=last, seconds=200)
    after = servers(under=instance.process.pid)
    instance.post(f"runs/{run}/stop/")
    instance.wait_for(run, "stopped")

    assert any(step["grad_norm"] for step in instance.results(f"runs/{run}/metrics/"))
    rollouts = [
        each for step in range(last) for each in instance.results(f"runs/{run}/rollouts/", step=step + 1)
    ]
    assert len(rollouts) == 8 * last and None not in [each["reward"] for each in rollouts]
    assert len(before) == len(after) == 2
    wait_until(lambda: not any(map(is_alive, before + after)), 15, "Gym's servers outlived their run")
