import json

import pytest

from rollouts.errors import CoppiceError
from tests.support.agents import agent
from tests.support.stronger_model import KEY, adds_with_a_tool, stronger_model
from tests.webapp.bench.support import perform_job
from tests.webapp.projects.conftest import person
from webapp.curation.models import DemonstrationJob
from webapp.environments.models import Dataset
from webapp.execution.child import first_cause
from webapp.execution.kinds import module_of
from webapp.jobs.lease import Lease
from webapp.workers.release import release

ROWS = [{"question": f"{a} + 2", "answer": str(a + 2)} for a in range(3)]
ADD = 'def add(a: int, b: int):\n    """Adds."""\n    return a + b\n'
SCHEMA = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
AGENT = f"""
def ask(messages, **more):
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({{"model": "m", "messages": messages, **more}}).encode(),
        {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}},
    )
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

chat("Name this session, number 1 of 1")
messages = [{{"role": "system", "content": os.environ["KEY"]}}, *json.load(open(os.environ["COPPICE_MESSAGES_FILE"]))]
while calls := (reply := ask(messages, tools=[{SCHEMA}])).get("tool_calls"):
    total = sum(json.loads(calls[0]["function"]["arguments"]).values())
    messages += [reply, {{"role": "tool", "tool_call_id": calls[0]["id"], "content": str(total)}}]
"""


@pytest.fixture
def model():
    with stronger_model() as server:
        yield server


@pytest.fixture
def start(api, stored, model):
    def start(provider=None, spec=(), **settings):
        environment = api.create(
            "environments/",
            name="sums",
            dataset=stored(ROWS).pk,
            eval_dataset=stored([{"question": "7 + 7", "answer": "14"}]).pk,
            prompt={"user": "{{ question }}"},
            provider=provider or {"kind": "single_turn"},
            rewards=[{"kind": "exact_match"}],
            hidden_columns=["answer"],
            secrets={"KEY": KEY, "OTHER": "not-the-right-key"},
            retries=0,
            **dict(spec),
        )["id"]
        body = {"url": model.url, "model": "strong", "api_key_secret": "KEY", **settings}
        return api.post("demonstration-jobs/", {"environment": environment, **body})

    return start


def rows_made_by(response):
    perform_job(DemonstrationJob, response.json()["id"])
    job = DemonstrationJob.objects.get()
    assert not job.played.exists()
    return list(job.dataset.tasks.order_by("index").values_list("data", flat=True))


def failure_of(response, status="failed"):
    lease = Lease.take(DemonstrationJob, response.json()["id"])
    with pytest.raises((CoppiceError, ExceptionGroup)) as raised:
        module_of(DemonstrationJob).perform(lease, DemonstrationJob.objects.get().secrets())
    with lease.writing() as job:
        release(job, status)
    return str(first_cause(raised.value))


def conversation(a):
    call = {"type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": a}}}
    return [
        {"role": "user", "content": f"{a} + 2"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": str(a + 2)},
        {"role": "assistant", "content": str(a + 2)},
    ]


def test_it_plays_the_real_tools_and_waits_when_told_to(with_jobs, api, start, model):
    model.refusals = [(429, {"Retry-After": "0.3"}, ""), (400, {}, "Use 'max_completion_tokens' instead.")]
    rows = rows_made_by(start({"kind": "tools", "code": ADD}, concurrency=1))
    offered = model.requests[0]["tools"]
    expected = [{**ROWS[a], "messages": conversation(a), "tools": offered} for a in (1, 2)]
    assert json.dumps(rows) == json.dumps(expected) and offered[0]["function"]["name"] == "add"
    assert model.times[1] - model.times[0] >= 0.3
    assert model.requests[-1]["max_completion_tokens"] == 4096 and "7 + 7" not in str(model.requests)
    assert model.requests[-1]["messages"][-1]["tool_call_id"] == "own-2"
    (job,) = api.results("demonstration-jobs/")
    assert (job["tasks_done"], job["kept"], job["first_rejected"]) == (3, 2, "No idea.")


def test_it_plays_an_agent_through_the_gateway(with_jobs, start, model):
    spec = {"train_calls": {"skip_containing": ["Name this session"]}}
    rows = rows_made_by(start(agent(AGENT), spec, keep_reasoning=True))
    assert [row["answer"] for row in rows] == ["3", "4"] and rows[0]["tools"] == [SCHEMA]
    system, *said = rows[0]["messages"]
    assert system["content"] == "[secret KEY]" and KEY not in json.dumps([rows, model.requests])
    assert said[2].pop("tool_call_id") and said[3].pop("reasoning_content") == "The tool knows."
    assert said == conversation(1)


@pytest.mark.full
def test_a_stop_sequence_ends_the_reply(with_jobs, start, model):
    model.reply = lambda _: {"content": "3\nObservation: made up", "finish_reason": "length"}
    code = AGENT.partition("chat(")[0] + "ask([{'role': 'user', 'content': '?'}], stop=['\\nObservation'])"
    (row,) = rows_made_by(start(agent(code)))
    assert (row["answer"], row["messages"][-1]["content"]) == ("3", "3")


@pytest.mark.full
def test_a_later_attempt_pays_for_no_task_again(with_jobs, start, model):
    def revoked_after_two(request):
        model.refusals += [(403, {}, "No credit.")] * (len(model.requests) == 2)
        return adds_with_a_tool(request)

    model.reply = revoked_after_two
    assert "403: No credit." in failure_of(job := start(concurrency=1), "queued")
    assert [row["answer"] for row in rows_made_by(job)] == ["3", "4"] and len(model.requests) == 4


@pytest.mark.full
def test_what_a_failed_job_kept_can_be_saved_once(with_jobs, api, browser, start, model):
    def fails_on_the_last(request):
        model.refusals += [(404, {}, "Gone.")] * (len(model.requests) == 2)
        return adds_with_a_tool(request)

    model.reply, job = fails_on_the_last, start(concurrency=1)
    path = f"demonstration-jobs/{job.json()['id']}/"
    assert api.post(f"{path}save/").status_code == 409
    failure_of(job)
    assert "Save what it kept" in browser.get(f"/{path}").text
    dataset = Dataset.objects.get(pk=api.post(f"{path}save/").json()["dataset"])
    assert dataset.row_count == 1 and api.post(f"{path}save/").status_code == 409
    assert f"config.loss.dataset={dataset.pk}" in browser.get(f"/{path}").text


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "reply", "cause"),
    [
        ({"api_key_secret": "OTHER"}, {}, "answered 401"),
        ({}, {"content": "5"}, "No rollout earned 1. The best of 3 earned 0."),
        ({}, {"content": "3", "finish_reason": "length"}, "was cut off"),
        ({}, {"content": ["3"]}, "no chat completion"),
        ({}, {"tool_calls": [{"function": {"name": "guess"}}]}, "not offered: guess"),
    ],
)
def test_a_job_that_keeps_nothing_says_why(with_jobs, start, model, settings, reply, cause):
    model.reply = lambda _: reply
    assert cause in failure_of(start(**settings))
    assert DemonstrationJob.objects.get().dataset is None


def test_a_url_needs_the_permission_to_write_code(api, start, model):
    for field, value in (("url", "file:///models"), ("api_key_secret", "NONE"), ("concurrency", 0)):
        refusal = start(**{field: value})
        assert refusal.status_code == 400 and field in refusal.text
    job = start().json()
    member = person("member", {DemonstrationJob.objects.get().project: "member"})
    body = {"environment": job["environment"], "url": model.url, "model": "strong"}
    assert "permission to write code" in member.api.post("demonstration-jobs/", body).text
    assert (
        "permission to write code"
        in member.page.post(f"/environments/{job['environment']}/demonstrate/", body).text
    )
    assert api.post(f"demonstration-jobs/{job['id']}/stop/").json()["status"] == "stopped"
    assert DemonstrationJob.objects.count() == 1 and not model.requests
