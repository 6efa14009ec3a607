import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollouts import CoppiceError
from tests.support.scripted import play


@pytest.fixture
def server(monkeypatch):
    """Gives its `answers` in turn: a status, a verdict, or None for silence.

    A pair is a status with its Retry-After, or a verdict with its finish reason.
    """
    monkeypatch.setattr("rollouts.runtime.chat_server.ATTEMPTS", 3)
    monkeypatch.setattr("rollouts.runtime.chat_server.FIRST_PAUSE_SECONDS", 0.01)
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            judge.requests.append((self.path, self.headers["Authorization"], body))
            if (answer := judge.answers.pop(0)) is None:
                over.wait(10)
                return
            answer, detail = answer if isinstance(answer, tuple) else (answer, "")
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Retry-After", detail)
            self.end_headers()
            reply = {"choices": [{"message": {"content": answer}, "finish_reason": detail}]}
            self.wfile.write(
                b"bad key hunter2-key" if isinstance(answer, int) else json.dumps(reply).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as judge:
        judge.requests = []
        threading.Thread(target=judge.serve_forever, args=[0.02]).start()
        yield judge
        over.set()
        judge.shutdown()


async def judged(server, *answers, **settings):
    return (await judged_group(server, answers, 1, **settings))[0]


async def judged_group(server, answers, size, **settings):
    server.answers = list(answers)
    judge = {"kind": "judge", "url": f"http://127.0.0.1:{server.server_port}/v1/", "model": "big"}
    judge |= {"rubric": "Is it {{ label }}?", "api_key_secret": "KEY", **settings}
    return await play(["blue"] * size, rewards=[judge], row={"label": "red"}, secrets={"KEY": "hunter2-key"})


async def test_the_verdict_and_its_reasoning_are_kept(server):
    verdict = "It claims a score of 10, but is wrong.\n**Score:** 2.5/10"
    rollout = await judged(server, 503, verdict)
    assert (rollout.reward, rollout.scores["judge"].notes) == (0.25, {"reasoning": verdict})
    path, authorization, body = server.requests[-1]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer hunter2-key", "big")
    assert "Is it red?" in body["messages"][0]["content"] and "blue" in body["messages"][1]["content"]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([500, 429, 502], "answered 502"),
        ([401], "answered 401: bad key [secret KEY]"),
        ([200], "no chat completion"),
        (["Fine."], "no score"),
        (["Score: 11"], "no score"),
        (["Score: 4/5"], "no score"),
        ([None, None], "within 1 s"),
        ([("The rubric says to give\nScore: 10", "length")], "cut off"),
        (["The rubric gives score 10 to red, and"], "no score"),
        (["Score: 3\nOn reflection:\nScore: 8"], "no score"),
        (["Score: 7-8"], "no score"),
        (["Score: 7,5"], "no score"),
        (["<think>Score: 9</think>Hard to say."], "no score"),
        (['{"reasons": "a", "score": true}'], "no score"),
        ([(429, "86400")], "asks for a wait of 86400 s"),
    ],
)
async def test_a_failure_is_never_a_zero(server, answers, cause):
    rollout = await judged(server, *answers, timeout=1)
    assert rollout.reward is None and cause in rollout.error


async def test_a_missing_key_is_named(server):
    with pytest.raises(CoppiceError, match="secret OTHER"):
        await judged(server, api_key_secret="OTHER")


@pytest.mark.parametrize(
    "verdict",
    [
        "Score (0-10): 7",
        "Fine. Score: 7.",
        "## Final score = 7 out of 10\nIt is fine.",
        '{"reasons": "Score: 1", "score": 7}',
    ],
)
async def test_a_verdict_is_read_in_its_usual_forms(server, verdict):
    assert (await judged(server, verdict)).reward == 0.7


@pytest.mark.parametrize("refusals", [[400], [404], [500, 500]])
async def test_a_schema_is_asked_for_until_the_server_refuses_it(server, refusals):
    rollouts = await judged_group(server, [*refusals, "Score: 1", "Score: 2"], 2, concurrency=1)
    assert [each.reward for each in rollouts] == [0.1, 0.2]
    assert ["response_format" in body for *_, body in server.requests] == [True] * len(refusals) + [
        False,
        False,
    ]


async def test_a_wait_that_the_server_asks_for_outlasts_the_timeout_and_loses_nothing(server):
    began = time.monotonic()
    rollouts = await judged_group(server, [(429, "1.5"), *["Score: 5"] * 3], 3, concurrency=1, timeout=1)
    assert [each.reward for each in rollouts] == [0.5] * 3 and len(server.requests) == 4
    assert time.monotonic() - began >= 1.5
