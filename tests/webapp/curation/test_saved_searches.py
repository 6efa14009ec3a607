import json

from rollouts import types
from tests.webapp.trajectories.conftest import said, store
from webapp.curation import saved_searches
from webapp.curation.conversations import rows_of
from webapp.environments.models import Dataset, Revision
from webapp.runs.mixing import MixEntry
from webapp.runs.services import launch_evaluation

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"z": 1, "a": 2}}}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*messages, **fields):
    return types.Call([1], [2], [0.0], [0], messages=list(messages), **fields)


def save(api, run, **body):
    return api.post(f"environments/{run.first.revision.environment_id}/demonstrations/", body)


def rows(response):
    assert response.status_code == 201, response.text
    return [
        task.data for task in Dataset.objects.get(pk=response.json()["dataset"]["id"]).tasks.order_by("index")
    ]


def replies(response):
    return [(row["question"], row["messages"][-1]["content"]) for row in rows(response)]


def test_each_reply_has_weight_in_exactly_one_row():
    shot = [user("1?"), reply("supplied")]
    calls = [
        call(*shot, user("2?"), reply("trunk"), tools=TOOLS),
        call(user("left?"), reply("left"), parent=0),
        call(user("right?"), reply("right"), parent=0),
        call(user("more?"), reply("cut of"), parent=2, finish_reason="length"),
        call(user("title?"), reply("aside"), trained=False, tools=[]),
        call(user("2?"), reply("trunk"), user("rewritten?"), reply("again"), tools=[]),
    ]
    found = list(rows_of({"id": 7, "messages": "replaced"}, calls))
    turns = [[(each["content"], each.get("weight", 1)) for each in row["messages"][1::2]] for row in found]
    assert turns == [
        [("supplied", 0), ("trunk", 1), ("left", 1)],
        [("supplied", 0), ("trunk", 0), ("right", 1)],
        [("trunk", 0), ("again", 1)],
    ]
    assert [(row["id"], row["tools"]) for row in found] == [(7, TOOLS), (7, TOOLS), (7, [])]


def test_a_malformed_tool_call_is_only_context():
    told = {"role": "tool", "content": "Error: it is no JSON."}
    calls = [
        call(user("?"), reply("<tool_call>{"), tools=TOOLS),
        call(told, reply("", tool_calls=[{"name": "add"}]), parent=0),
        call({"role": "tool", "content": "5"}, reply("5"), parent=1),
    ]
    (row,) = rows_of({}, calls)
    assert [each.get("weight", 1) for each in row["messages"][1::2]] == [0, 1, 1]


def test_the_best_of_each_group_is_saved_with_its_task_and_tools(api, run):
    solved = types.Rollout([call(user("?"), reply("first"), tools=TOOLS)], reward=1)
    ids = store(run, said("wrong"), said("unscored", None), solved, said("tied", 1), step=1, task=3)
    store(run, said("unscored", None), step=1)
    for best, expected in (("true", [ids[2]]), ("false", [ids[0], ids[1], ids[3], ids[3] + 1])):
        assert [each["id"] for each in api.results(f"runs/{run.pk}/rollouts/", best=best)] == expected
    row = {"question": "3 + 2", "answer": "5", "messages": [user("?"), reply("first")], "tools": TOOLS}
    assert json.dumps(rows(save(api, run, search={"run": run.pk, "best": True}))) == json.dumps([row])
    assert replies(save(api, run, search={"text": "TIED"})) == [("3 + 2", "tied")]


def test_held_out_rollouts_are_left_out_unless_asked_for(api, run, sums, stored):
    store(run, said("trained", 1), step=1, task=1)
    aside = call(user("Name this session"), reply("Sums"), trained=False)
    store(
        run, types.Rollout([aside, call(user("?"), reply("evaluated"), trained=False)]), eval_step=1, task=1
    )
    saved = save(api, run)
    assert replies(saved) == [("1 + 2", "trained")] and saved.json()["left_out"] == {"held_out": 1}
    assert replies(save(api, run, held_out=True)) == [("1 + 2", "trained"), ("7 + 2", "evaluated")]
    later = {"dataset": stored([{"question": "9", "answer": "9"}]).pk, "eval_dataset": run.first.dataset_id}
    assert api.patch(f"environments/{sums.pk}/", later).status_code == 200
    assert "2 of held-out tasks" in save(api, run).text


def test_an_evaluation_of_training_tasks_is_not_held_out(api, owner, sums):
    assert api.patch(f"environments/{sums.pk}/", {"eval_dataset": None}).status_code == 200
    sums.refresh_from_db()
    run = launch_evaluation(name="strong", mix=[MixEntry(sums)], config={"model": "m"}, user=owner)
    store(run, said("right", 1), said("wrong"), eval_step=0, task=4)
    assert replies(save(api, run, search={"reward_min": 1})) == [("4 + 2", "right")]
    assert api.create(f"runs/{run.pk}/pass-rates/filter/", untried="drop", revise=True)["revision"] == 3


def test_an_agents_rollout_from_before_tools_were_stored_is_left_out(api, run):
    store(run, said("", 1, tool="read"), step=1)
    assert "tools" not in rows(save(api, run))[0]
    spec = run.first.revision.spec
    Revision.objects.update(spec={**spec, "provider": {"kind": "command"}})
    assert "without the schemas of their tools" in save(api, run).text


def test_a_search_that_cannot_be_saved_is_refused(api, run, monkeypatch):
    store(run, said("one"), said("two"), step=1)
    count = Dataset.objects.count()
    for search, problem in (
        ({"rewardmin": 1}, "no such filter"),
        ({"best": "maybe"}, "search.best"),
        ({"pattern": "("}, "no valid regular expression"),
        ({"reward_min": 5}, "No rollout"),
        ([], "Give an object"),
    ):
        assert problem in save(api, run, search=search).text
    monkeypatch.setattr(saved_searches, "MAX_ROLLOUTS", 1)
    assert "limit of 1 matches" in save(api, run).text and Dataset.objects.count() == count


def test_the_page_warns_of_low_rewards_and_offers_the_launch(browser, run):
    store(run, said("right", 1), said("wrong"), step=1)
    path = f"/runs/{run.pk}/demonstrations/"
    assert path in browser.get(f"/runs/{run.pk}/search/").text
    assert "whatever its reward" in browser.get(path).text
    saved = browser.post(f"{path}?reward_min=1", {"name": "good"}, follow=True)
    dataset = Dataset.objects.get(name="good", row_count=1)
    assert f"clone={run.pk}&amp;config.loss.name=sft&amp;config.loss.dataset={dataset.pk}" in saved.text
