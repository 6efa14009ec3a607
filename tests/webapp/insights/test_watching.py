import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.records import make_run
from webapp.insights import logs
from webapp.insights.curves import thinned
from webapp.runs.models import Checkpoint, Evaluation, Part, Run, Step


def lengthen(run, steps):
    """A spike at step 777, and an evaluation and a checkpoint at every tenth."""
    own = {"run": run, "attempt": 1}
    Step.objects.bulk_create(
        Step(**own, step=step, metrics={"loss": 99 if step == 777 else step % 7})
        for step in range(3, steps + 1)
    )
    tenths = range(10, steps + 1, 10)
    Evaluation.objects.bulk_create(
        Evaluation(**own, step=step, tasks=1, reward_mean=step == 30) for step in tenths
    )
    Checkpoint.objects.bulk_create(Checkpoint(**own, step=step, size_bytes=1) for step in tenths)
    Run.objects.filter(pk=run.pk).update(step=steps)


def curve(client, run, metric, **query):
    return client.get(f"/api/v1/runs/{run.pk}/curves/{metric}/", query).json()


@given(st.lists(st.none() | st.floats(-9, 9), min_size=1, max_size=200), st.integers(10, 60))
def test_thinning_keeps_the_ends_and_extremes_within_its_points(values, points):
    kept = list(thinned([values], len(values), points))
    assert len(kept) <= points and kept == sorted(set(kept)) and (kept[0], kept[-1]) == (0, len(values) - 1)
    measured = [value for value in values if value is not None]
    assert not measured or {min(measured), max(measured)} <= {values[at] for at in kept}


def test_a_long_curve_keeps_its_spike_and_a_zoom_has_every_step(browser, played_run):
    lengthen(played_run, 2000)
    whole = curve(browser, played_run, "loss", points=100)
    assert whole["count"] == 2000 and len(whole["steps"]) <= 100
    assert whole["lines"][0]["values"][whole["steps"].index(777)] == 99
    assert whole["lines"][0]["smoothed"][-1] == pytest.approx(3, abs=0.1)
    assert curve(browser, played_run, "loss", first=770, last=780)["steps"] == list(range(770, 781))


def test_the_page_of_a_long_run_is_bounded_but_offers_everything(browser, played_run):
    lengthen(played_run, 2000)
    page = browser.get(f"/runs/{played_run.pk}/")
    assert len(page.content) < 150_000 and len(page.context["snapshot"]["steps"]) < 60
    assert {2, 30, 2000} <= {checkpoint.step for checkpoint, _ in page.context["checkpoints"]}
    assert len(browser.get(f"/runs/{played_run.pk}/checkpoints/?all").context["checkpoints"]) == 201


def test_curves_have_named_lines_nulls_and_the_later_attempt(browser, played_run):
    played_run.steps.filter(step=1).update(metrics={"stop_reasons": {"length": 1}, "reward_mean": None})
    played_run.steps.filter(step=2).update(superseded=True)
    Step.objects.create(
        run=played_run, attempt=2, step=2, metrics={"stop_reasons": {"stop": 1}, "reward_mean": 0.5}
    )
    lines = curve(browser, played_run, "stop_reasons")["lines"]
    assert {line["name"]: line["values"] for line in lines} == {"length": [1, 0], "stop": [0, 1]}
    assert curve(browser, played_run, "reward_mean")["lines"][0]["values"] == [None, 0.5]
    played_run.evaluations.update(
        reward_low=0.5, reward_high=0.75, metrics={"environments": {"a": {"reward_mean": 1}}}
    )
    assert curve(browser, played_run, "held_out")["band"] == [[0.5], [0.75]]
    assert curve(browser, played_run, "held_out_environments")["lines"][0]["name"] == "a"


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("curves/nothing/", 404, "reward_mean"),
        ("curves/loss/?points=10001", 400, "points"),
        ("curves/loss/?first=5&last=4", 400, "last"),
        ("curves/loss/?first=99999999999", 400, "first"),
        ("logs/attempt-2/", 404, "no such log"),
        ("logs/attempt-1/?offset=-1", 400, "offset"),
    ],
)
def test_bad_input_is_named(browser, played_run, path, status, cause):
    Run.objects.update(attempt=1)
    response = browser.get(f"/api/v1/runs/{played_run.pk}/{path}")
    assert response.status_code == status and cause in response.text


def test_logs_are_listed_tailed_and_followed_without_cutting_a_character(
    browser, played_run, settings, tmp_path
):
    def piece(name="attempt-1", **query):
        return browser.get(f"/api/v1/runs/{played_run.pk}/logs/{name}/", query).json()

    settings.COPPICE_HOME = tmp_path
    Run.objects.update(attempt=1)
    part = Part.objects.create(run=played_run, run_attempt=1, role="collector", number=1, attempt=1)
    listed = browser.get(f"/api/v1/runs/{played_run.pk}/logs/").json()["results"]
    assert [log["name"] for log in listed] == ["attempt-1", f"part-{part.pk}"]
    assert piece()["text"] == ""
    part.folder.mkdir(parents=True)
    (part.folder / "attempt-1.log").write_bytes(b"nul\0 bad\xff\n")
    assert piece(f"part-{part.pk}")["text"] == "nul\0 bad\ufffd\n"

    text = "".join(f"{line} {'€' * 30}\n" for line in range(3000))
    (played_run.folder / "attempt-1.log").write_text(text)
    tail = piece()
    assert text.endswith(f"\n{tail['text']}") and 0 < len(tail["text"].encode()) <= logs.MAX_BYTES
    assert piece(offset=10**30)["next_offset"] == tail["next_offset"] == tail["size"]
    followed, offset = "", 0
    while (more := piece(offset=offset))["text"]:
        followed, offset = followed + more["text"], more["next_offset"]
    assert followed == text


def test_the_list_of_runs_is_searched_and_filtered(browser, played_run, owner):
    def listed(**query):
        return [each.pk for each in browser.get("/", query).context["page"]]

    other = make_run(owner, model="Qwen/Qwen3")
    Run.objects.filter(pk=other.pk).update(name="100% second", status="failed")
    assert listed(search="ROUTING") == [other.pk, played_run.pk]
    assert listed(search="qwen second") == listed(search="%") == listed(status="failed") == [other.pk]
    assert listed(environment=played_run.first.revision.environment_id) == [played_run.pk]
    assert listed(kind="evaluation") == listed(search="steps") == listed(search="a\0") == []
    assert "No run matches" in browser.get("/?search=nothing").text
    assert "Status: Select a valid choice" in browser.get("/?status=odd").text
