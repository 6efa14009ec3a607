"""One synchronous run, checked against everything that the REST API promises."""

import json
import statistics
import time
from collections import Counter

import httpx
import pytest
from websockets.sync.client import connect

STEPS, GROUPS, GROUP_SIZE = 4, 2, 4
IDLE_SECONDS = 20


def watch(instance, run, after=0):
    url = f"{instance.url.replace('http', 'ws')}/ws/runs/{run}/?after={after}"
    return connect(url, additional_headers=instance.headers, proxy=None, ping_interval=None)


def events_until_ended(socket):
    events = []
    while not events or events[-1].get("status") not in ("succeeded", "failed", "stopped"):
        events.append(json.loads(socket.recv(timeout=120)))
    return events


@pytest.fixture(scope="module")
def idle(instance, environment, tiny_model):
    """A socket on a paused run, and when it last heard anything. It idles while the other tests run."""
    run = instance.launch(environment, tiny_model, steps=100_000)
    instance.post(f"runs/{run}/pause/")
    with watch(instance, run, after=instance.wait_for(run, "paused")["last_seq"]) as socket:
        yield run, socket, time.monotonic()


@pytest.fixture(scope="module")
def watched(instance, environment, tiny_model, idle):
    settings = {"max_staleness": 0, "eval": {"every": 3}, "optimizer": {"learning_rate": 1e-3}}
    run = instance.launch(environment, tiny_model, steps=STEPS, **settings)
    with watch(instance, run) as socket:
        events = events_until_ended(socket)
    assert events[-1]["status"] == "succeeded", events[-1]["error"]
    return run, events


@pytest.fixture(scope="module")
def run(watched):
    return watched[0]


def test_the_instance_is_healthy_while_it_works(instance, run):
    assert httpx.get(f"{instance.url}/healthz", trust_env=False).status_code == 200
    assert instance.get(f"runs/{run}/").items() >= {"status": "succeeded", "step": STEPS, "error": ""}.items()


def test_every_step_has_its_metrics(instance, run):
    metrics = instance.results(f"runs/{run}/metrics/")
    assert [each["step"] for each in metrics] == list(range(1, STEPS + 1))
    for each in metrics:
        assert each["logprob_gap"] < 1e-3
        assert each["staleness_max"] == 0
        assert min(each["grad_norm"], each["step_seconds"]) > 0
        assert isinstance(each["loss"], float)


def test_evaluations_come_first_last_and_in_between(instance, run):
    evals = instance.results(f"runs/{run}/evals/")
    assert [(each["step"], each["tasks"]) for each in evals] == [(0, 4), (3, 4), (4, 4)]
    for each in evals:
        rewards = [one["reward"] for one in instance.results(f"runs/{run}/rollouts/", eval_step=each["step"])]
        assert each["reward_mean"] == pytest.approx(statistics.fmean(rewards))


def test_a_step_is_made_of_its_rollouts(instance, run):
    for step in instance.results(f"runs/{run}/metrics/"):
        rollouts = instance.results(f"runs/{run}/rollouts/", step=step["step"])
        assert (
            list(Counter((each["group"], each["task"]) for each in rollouts).values())
            == [GROUP_SIZE] * GROUPS
        )
        assert step["reward_mean"] == pytest.approx(statistics.fmean(each["reward"] for each in rollouts))
        assert sum(each["advantage"] for each in rollouts) == pytest.approx(0, abs=1e-4)


def test_calls_hold_what_the_model_sampled(instance, run, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for listed in instance.results(f"runs/{run}/rollouts/", step=1):
        [call] = instance.get(f"rollouts/{listed['id']}/")["calls"]
        prompt, output = call["prompt_ids"], call["output_ids"]
        logprobs = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert call["logprobs"] == pytest.approx(logprobs[range(len(output)), output].tolist(), abs=1e-3)
        assert call["versions"] == [0] * len(output)
        assert call["trained"] or listed["group_status"] == "flat"


def test_live_events_have_no_gap_and_are_replayed_alike(instance, watched):
    run, events = watched
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    counts = Counter(event["type"] for event in events)
    assert (counts["step"], counts["sample"], counts["eval"]) == (STEPS, STEPS, 3)
    with watch(instance, run, after=5) as socket:
        assert events_until_ended(socket) == events[5:]
    assert instance.results(f"runs/{run}/events/") == events


def test_the_final_checkpoint_loads_and_has_changed(instance, run, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    final = instance.results(f"runs/{run}/checkpoints/")[-1]
    assert final["step"] == STEPS
    assert AutoTokenizer.from_pretrained(final["path"]).chat_template
    trained, untrained = map(AutoModelForCausalLM.from_pretrained, (final["path"], tiny_model))
    assert not trained.lm_head.weight.equal(untrained.lm_head.weight)


@pytest.mark.full
def test_a_socket_survives_idleness(instance, idle):
    run, socket, since = idle
    with pytest.raises(TimeoutError):
        socket.recv(timeout=max(0, since + IDLE_SECONDS - time.monotonic()))
    instance.post(f"runs/{run}/stop/")
    assert json.loads(socket.recv(timeout=5))["status"] == "stopped"
