import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import coppice
from tests.support.waiting import wait_until


def own_numbers(count):
    return {n: n for n in range(count)}


@pytest.fixture(params=["threads", "tasks"])
def play(request, run):
    """Plays a plain function either way."""

    def played(agent, **options):
        async def awaited(episode):
            return agent(episode)

        run.play(agent if request.param == "threads" else awaited, progress=False, **options)

    return played


def test_a_loop_gives_back_what_it_leaves_unfinished(desk, run):
    desk.offer(3)
    for episode in run.episodes():
        if episode.id == "2":
            break
    assert len(desk.errors) == 2 and not desk.held and not episode.finish(0)
    for episode in run.episodes():
        assert episode.finish(episode.task["n"]) and episode.finish(99)
    assert (desk.rewards, run.status) == (own_numbers(3), "succeeded")


def test_a_context_raises_a_bug_but_not_what_a_withdrawal_caused(desk, run):
    desk.offer(1)
    with pytest.raises(KeyError, match="2"):
        for episode in run.episodes():
            with episode:
                if episode.id == "1":
                    desk.withdraw("1")
                raise KeyError(episode.id)
    assert [error.splitlines()[-1] for error in desk.errors] == ["KeyError: '2'"]


def test_a_failed_run_is_raised(desk, play):
    desk.last_status = "failed"
    desk.offer(1)
    with pytest.raises(coppice.RunFailed, match="Out of memory"):
        play(lambda episode: 1)


def test_256_threads_play_at_once_and_no_claim_waits_for_one(desk, run):
    desk.offer(300)
    everyone = threading.Barrier(256, timeout=120)

    def agent(episode):
        if int(episode.id) <= 256:
            everyone.wait()
        return episode.task["n"]

    run.play(agent, concurrency=256, progress=False)
    assert (desk.rewards, desk.most_held, desk.errors) == (own_numbers(300), 256, [])


@pytest.mark.parametrize("form", ["loop", "async play", "play in a notebook"])
async def test_tasks_play_at_once(desk, run, form):
    desk.offer(12)
    everyone = asyncio.Barrier(4)

    async def agent(episode):
        async with episode, asyncio.timeout(60):
            await everyone.wait()
            finishing = episode.finish(episode.task["n"])
            if episode.task["n"] % 2:  # The others forget to.
                assert await finishing

    async with coppice.AsyncClient(desk.url, "token") as client:
        if form == "loop":
            async with asyncio.TaskGroup() as tasks:
                async for episode in (await client.run(1)).episodes(concurrency=4):
                    tasks.create_task(agent(episode))
        elif form == "async play":
            await (await client.run(1)).play(agent, concurrency=4, progress=False)
        else:
            run.play(agent, concurrency=4, progress=False)
    assert (desk.rewards, desk.most_held, desk.errors) == (own_numbers(12), 4, [])


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda episode: episode.task["missing"], "missing"),
        (lambda episode: None, "returned no reward"),
        (lambda episode: float("nan"), "reward: Give a finite number"),
        (lambda episode: "1", "reward: Give a finite number"),
    ],
)
def test_a_broken_agent_stops_the_play_and_gives_no_reward(desk, play, agent, message):
    desk.offer(20)
    with pytest.raises((KeyError, coppice.CoppiceError), match=message):
        play(agent, concurrency=2)
    assert not desk.rewards and message in desk.errors[0]


def test_a_bad_row_and_withdrawals_do_not_stop_the_play(desk, play, caplog):
    desk.offer(2)

    def agent(episode):
        if 1 < int(episode.id) < 20:
            if int(episode.id) % 2:
                desk.withdraw(episode.id)
            raise OSError("withdrawn" if int(episode.id) % 2 else "a bad row")
        return episode.task["n"]

    play(agent, concurrency=1)
    assert desk.rewards == own_numbers(2) and len(desk.errors) == 9
    assert "withdrawn" not in [str(each.args[1]) for each in caplog.records]
    assert [bool(each.exc_info) for each in caplog.records] == [True] + [False] * 8


def test_an_outage_that_fails_every_episode_is_ridden_out(desk, run, pauses):
    desk.offer(8)
    desk.mishaps = {"claims": [503, 204, "hang up"], "finish": ["hang up", 502] * 8}
    everyone = threading.Barrier(8, timeout=60)

    def agent(episode):
        if int(episode.id) <= 8:
            everyone.wait()
            raise ConnectionError
        return episode.task["n"]

    run.play(agent, progress=False)
    assert desk.rewards == own_numbers(8) and len(desk.errors) == 8


def test_a_claim_is_renewed_while_its_agent_blocks(desk, play):
    desk.claim_seconds = 0.04
    desk.offer(1)
    play(lambda episode: wait_until(lambda: len(desk.renewals) > 2, 30, "not renewed"))
    assert desk.rewards == {0: 1}


def test_renewal_can_be_left_to_the_agent(desk, run):
    desk.claim_seconds = 0
    desk.offer(1)
    episode = next(run.episodes(renew=False))
    assert episode.renew() and desk.renewals == ["1"]
    desk.withdraw("1")
    assert not episode.renew() and not episode.finish(1)


PROGRAM = """
import asyncio, signal, sys, time, coppice
signal.signal(signal.SIGINT, signal.default_int_handler)

def blocking(episode):
    print(flush=True)
    time.sleep(600)

async def swallowing(episode):
    print(flush=True)
    try:
        await asyncio.sleep(600)
    except BaseException:
        return 0

coppice.Client(sys.argv[1], "token").run(1).play(globals()[sys.argv[2]], concurrency=3, progress=False)
"""


@pytest.mark.parametrize("agent", ["blocking", "swallowing"])
def test_ctrl_c_gives_every_episode_back(desk, agent):
    desk.offer(2)  # So that a third request for a claim is waiting.
    variables = os.environ | {"PYTHONPATH": str(Path(coppice.__file__).parents[1])}
    command = [sys.executable, "-c", PROGRAM, desk.url, agent]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as program:
        try:
            assert program.stdout.read(2) == b"\n\n"
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=20)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            program.kill()
    assert not desk.rewards and desk.errors == ["The agent's program was stopped."] * 2


def test_the_model_is_called_at_the_address_at_which_the_server_was_reached(desk, run):
    desk.offer(1)
    with next(run.episodes()) as episode:
        assert episode.base_url == f"{desk.url}/gateway/{episode.id}/v1"
