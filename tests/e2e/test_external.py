"""Agents in their own process, with nothing but HTTP and the official clients."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.waiting import wait_until

OPENAI = openai.OpenAI(api_key="none", base_url="http://unset.invalid", max_retries=0)
ROWS = [{"text": f"name a colour {number}", "label": "red"} for number in range(6)]


def launch(instance, model, *, provider=None, environment=None, **config):
    fields = {
        "dataset": instance.upload(ROWS),
        "rewards": [],
        "hidden_columns": ["label"],
        **(environment or {}),
    }
    created = instance.create_environment(
        "external", provider={"kind": "external", **(provider or {})}, **fields
    )
    return instance.launch(created, model, **config)


def posting(instance, path, **body):
    """Rides out a web server that is being restarted."""

    def answered():
        try:
            response = instance.api.post(path, json=body, timeout=60)
        except httpx.TransportError:
            return None
        return response.status_code != 503 and [response]

    return wait_until(answered, 90, path)[0]


def claims(instance, run):
    while (response := posting(instance, f"runs/{run}/claims/")).status_code != 410:
        assert response.status_code in (201, 204), response.text
        if response.status_code == 201:
            yield response.json()


def hang_up_while_waiting(instance, run):
    """A task that went to this agent would hold the run up for minutes. While paused, it has none to give."""
    instance.post(f"runs/{run}/pause/")
    instance.wait_for(run, "paused")
    with pytest.raises(httpx.ReadTimeout):
        instance.api.post(f"runs/{run}/claims/", timeout=0.5)
    instance.post(f"runs/{run}/resume/")


def finish(instance, claim, **body):
    return posting(instance, f"claims/{claim['id']}/finish/", **body)


def chat(claim, *later, **options):
    client = OPENAI.with_options(base_url=claim["base_url"], api_key=claim["api_key"])
    reply = client.chat.completions.create(
        model=claim["model"], messages=[*claim["messages"], *later], **options
    )
    if options.get("stream"):
        return "".join(each.choices[0].delta.content or "" for each in reply if each.choices)
    return reply.choices[0].message.content


def play_honestly(instance, run, agents=3):
    """The reward is the reply's length and a half, so any other is false."""

    def play(_):
        for claim in claims(instance, run):
            try:
                text = chat(claim)
            except openai.APIError as error:
                finish(instance, claim, error=str(error))
            else:
                finish(instance, claim, reward=len(text) + 0.5)

    with ThreadPoolExecutor(agents) as pool:
        list(pool.map(play, range(agents)))


def assert_whole_and_true(instance, run, groups=2, size=4):
    record = instance.wait_for(run)
    assert record["status"] == "succeeded", record["error"]
    steps = range(1, record["step"] + 1)
    listed = [each for step in steps for each in instance.results(f"runs/{run}/rollouts/", step=step)]
    rollouts = [instance.get(f"rollouts/{each['id']}/") for each in listed]
    assert len(rollouts) == record["step"] * groups * size
    assert len({each["task"] for each in rollouts}) == record["step"] * groups
    assert all(each["reward"] == len(each["completion"]) + 0.5 for each in rollouts)
    return rollouts


def dense_gradient_norm(model, rollouts):
    module = AutoModelForCausalLM.from_pretrained(model)
    calls = [call for each in rollouts for call in each["calls"]]
    for call in calls:
        ids, start = call["prompt_ids"] + call["output_ids"], len(call["prompt_ids"])
        logprobs = module(torch.tensor([ids[:-1]])).logits[0, start - 1 :].log_softmax(-1)
        chosen = logprobs[range(len(logprobs)), call["output_ids"]]
        assert chosen.tolist() == pytest.approx(call["logprobs"], abs=1e-4)
        (-call["advantage"] * chosen.sum() / sum(len(each["output_ids"]) for each in calls)).backward()
    return torch.cat([each.grad.flatten() for each in module.parameters()]).norm().item()


def test_agents_claim_call_and_finish_and_the_gradient_is_the_dense_one(instance, tiny_model):
    held_out = {"eval_dataset": instance.upload(ROWS[:1], "held-out")}
    run = launch(instance, tiny_model, environment=held_out, steps=1, advantage={"credit": "turn"})
    hang_up_while_waiting(instance, run)
    wait_until(lambda: "Waiting for an agent" in instance.get(f"runs/{run}/")["phase"], 120, "no such phase")
    assert "waits for an agent" in str(instance.get(f"runs/{run}/health/"))
    seen = []
    for claim in claims(instance, run):
        assert list(claim["task"]) == ["text"] and claim["base_url"].startswith(instance.url)
        said = {"role": "assistant", "content": chat(claim, stream=True)}
        again = chat(claim, said, {"role": "user", "content": "again"})
        with anthropic.Anthropic(base_url=claim["base_url"], api_key=claim["api_key"]) as client:
            client.messages.create(
                model="any", max_tokens=9, messages=[{"role": "user", "content": "in short"}]
            )
        if not seen:
            key = {"Authorization": f"Bearer {claim['api_key']}"}
            for path in (f"claims/{claim['id']}/renew/", f"runs/{run}/claims/"):
                assert instance.api.post(path, headers=key).status_code == 401
            assert posting(instance, f"claims/{claim['id']}/renew/").status_code == 200
            assert "2 turn_rewards for 3 turns" in finish(instance, claim, turn_rewards=[1, 2]).text
        else:
            for stolen in (
                {**claim, "api_key": seen[-1]["api_key"]},
                seen[-1],
                {**claim, "api_key": instance.token},
            ):
                with pytest.raises(openai.AuthenticationError):
                    chat(stolen)
        turns = {"turn_rewards": [0.25, len(again), None], "turn_states": ["first", "second", "third"]}
        assert (
            finish(instance, claim, reward=len(seen), info={"place": len(seen)}, **turns).status_code == 200
        )
        assert finish(instance, claim, reward=-99).status_code == 200
        seen.append(claim)
    assert instance.wait_for(run)["status"] == "succeeded"
    assert (len(seen), sum(claim["held_out"] for claim in seen)) == (10, 2)
    rollouts = [
        instance.get(f"rollouts/{each['id']}/") for each in instance.results(f"runs/{run}/rollouts/", step=1)
    ]
    for each in rollouts:
        first, second, third = each["calls"]
        assert (first["parent"], second["parent"], third["parent"]) == (None, 0, None)
        assert (
            each["reward"]
            == each["scores"]["environment"]["value"]
            == each["info"]["place"] + 0.25 + second["reward"]
        )
    (step,) = instance.results(f"runs/{run}/metrics/")
    assert step["partnered_share"] == 1
    assert step["grad_norm"] == pytest.approx(dense_gradient_norm(tiny_model, rollouts), rel=1e-3)


@pytest.mark.full
def test_claims_that_lapse_are_offered_again_and_waiting_is_no_stall(instance, tiny_model):
    limits = {"retries": 0, "rollout_timeout": 8}
    run = launch(
        instance, tiny_model, provider={"claim_seconds": 3}, environment=limits, steps=2, stall_minutes=0.4
    )
    killed, asleep = (claim for claim, _ in zip(claims(instance, run), range(2), strict=False))
    chat(killed), chat(asleep)
    wait_until(lambda: "Waiting for an agent" in instance.get(f"runs/{run}/")["phase"], 60, "no such phase")
    with pytest.raises(TimeoutError):
        wait_until(lambda: instance.get(f"runs/{run}/")["attempt"] > 1, 27, "longer than its patience")
    assert finish(instance, asleep, reward=0).status_code == 410
    with pytest.raises(openai.AuthenticationError, match="lapsed"):
        chat(asleep)
    play_honestly(instance, run)
    assert sum(each["retries"] for each in assert_whole_and_true(instance, run)) >= 2


@pytest.mark.full
@pytest.mark.parametrize("fault", ["web server", "collector", "pause"])
def test_no_task_is_lost_and_no_reward_is_false(instance, tiny_model, fault):
    placement = {"placement": "separate"} if fault == "collector" else {}
    run = launch(instance, tiny_model, provider={"claim_seconds": 10}, steps=3, **placement)
    held = next(claims(instance, run))
    text = chat(held)
    if fault == "pause":
        instance.post(f"runs/{run}/pause/")
        instance.wait_for(run, "paused")
        instance.post(f"runs/{run}/resume/")
    elif fault == "collector":
        (part,) = instance.results(f"runs/{run}/parts/")
        (process,) = instance.processes("webapp.execution.child", "runs.part", str(part["id"]))
        process.kill()
    else:
        (process,) = instance.processes("webapp.local.web")
        process.kill()
    status = finish(instance, held, reward=len(text) + 0.5).status_code
    assert status in (200, 410) if fault == "web server" else status == 410
    play_honestly(instance, run)
    assert_whole_and_true(instance, run)
