"""The client as a user has it: alone in a new environment, against `coppice up`."""

import asyncio
import json
import subprocess
from pathlib import Path

import openai
import pytest
from transformers import AutoModelForCausalLM

import coppice
from tests.support.installing import UV
from tests.support.instance import ROWS

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

SCRIPT = """
import importlib.metadata, json, re, sys
import coppice, httpx

VOWELS = re.compile("[aeiou]")

def share(text):
    return len(VOWELS.findall(text)) / max(len(text), 1)

def vowels(completion):
    return share(completion)

def agent(episode):
    if not mishaps:
        mishaps.append(episode.id)
        raise OSError("The agent's database is locked.")
    answer = httpx.post(
        f"{episode.base_url}/chat/completions",
        json={"model": episode.model, "messages": episode.messages},
        headers={"Authorization": f"Bearer {episode.api_key}"},
        timeout=300,
        trust_env=False,
    )
    return share(answer.raise_for_status().json()["choices"][0]["message"]["content"] or "")

mishaps, client = [], coppice.Client()
rows = [{"text": f"name a colour {number}"} for number in range(24)]
run = client.launch(
    environment={"dataset": rows, "prompt": "{{ text }}", "provider": "external", "rewards": [vowels]},
    config={"model": sys.argv[1], "steps": 2, "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 6}},
)
run.play(agent, concurrency=4)
run.export("model")
installed = [each.name for each in importlib.metadata.distributions()]
print(json.dumps([run.status, run.metrics(), run.rollouts(step=2), installed]))
"""


def test_the_client_alone_trains_an_agent(instance, tiny_model, tmp_path):
    subprocess.run([*UV, "venv", tmp_path / "venv"], check=True, timeout=120)
    python, folder = tmp_path / "venv/bin/python", Path(coppice.__file__).parents[1]
    subprocess.run([*UV, "pip", "install", "--python", python, folder], check=True, timeout=600)
    (tmp_path / "train.py").write_text(SCRIPT)

    command = [python, "-E", "train.py", tiny_model]
    done = subprocess.run(
        command, cwd=tmp_path, env=instance.env, capture_output=True, text=True, timeout=600
    )

    assert done.returncode == 0, done.stderr
    status, metrics, rollouts, installed = json.loads(done.stdout)
    assert "coppice-rl-client" in installed and not {"coppice", "coppice-rl", "Django"} & set(installed)
    assert status == "succeeded" and [each["step"] for each in metrics] == [1, 2]
    assert "database is locked" in done.stderr and "2/2" in done.stderr
    scores = [[each["scores"][name]["value"] for name in ("environment", "vowels")] for each in rollouts]
    assert len(scores) == 8 and any(ours for ours, _ in scores)
    assert all(ours == pytest.approx(workers) for ours, workers in scores)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").num_parameters() > 0


async def test_play_outlasts_a_pause_and_a_killed_web_server(instance, tiny_model):
    reached, mishaps_are_over = asyncio.Event(), asyncio.Event()

    async def agent(episode):
        reached.set()
        await mishaps_are_over.wait()
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as model:
            reply = await model.chat.completions.create(model=episode.model, messages=episode.messages)
        await episode.finish(len(reply.choices[0].message.content or ""), info={"by": "agent"})

    async with coppice.AsyncClient(instance.url, instance.token) as client:
        environment = {"dataset": ROWS, "prompt": "{{ text }}", "provider": "external"}
        config = {"steps": 1, "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 6}}
        run = await client.launch(environment, {"model": tiny_model, **config})
        playing = asyncio.create_task(run.play(agent, concurrency=4))
        await asyncio.wait_for(reached.wait(), 300)
        await run.pause()
        assert run.status == "paused"
        [web] = instance.processes("webapp.local.web")
        web.kill()
        await run.refresh()
        await run.resume()
        mishaps_are_over.set()
        await playing
        assert run.status == "succeeded"

        await run.resume({"steps": 2})
        async for episode in run.episodes():
            async with episode:
                await agent(episode)
        assert [each["step"] for each in await run.metrics()] == [1, 2]
        trained = [each for step in (1, 2) for each in await run.rollouts(step=step)]
    assert len(trained) == 16 and all(each["reward"] == len(each["completion"]) for each in trained)
