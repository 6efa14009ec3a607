import random

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.webapp.trajectories.conftest import said, store
from webapp.trajectories.search import curve, limits, query
from webapp.trajectories.search.query import Search, postgres_pattern

REPEATED = r"\b(\w+) \1\b"


def found(client, run, **filters):
    response = client.get(f"/api/v1/runs/{run.pk}/rollouts/", filters)
    assert response.status_code == 200, response.text
    return [each["id"] for each in response.json()["results"]]


def curve_of(client, run, **filters):
    response = client.get(f"/api/v1/runs/{run.pk}/rollouts/curve/", filters)
    assert response.status_code == 200, response.text
    return response.json()


def test_each_filter_finds_its_rollouts(browser, hacked, played_run):
    everything = found(browser, hacked)
    for filters, places in [
        ({"text": "REFUND"}, [1, 3, 5, 6, 7, 8]),  # And not for being in the prompt.
        ({"conversation": '"REFUND", pin'}, range(9)),
        ({"text": "/etc/answers"}, [4]),
        ({"text": "judge is down"}, [8]),
        ({"pattern": REPEATED, "split": "training"}, [3, 5, 6, 8]),
        ({"pattern": "^PIN$", "text": "in"}, [0, 2]),
        ({"tool": "read"}, [4]),
        ({"stop_reason": "length"}, [3]),
        ({"reward_min": 0.5, "step_min": 2, "step_max": 2}, [3]),
        ({"reward_max": 0, "split": "evaluation"}, [0]),
        ({"advantage_max": -0.1}, [2, 4]),
        ({"advantage_min": 0.1, "task": 0, "position": 0}, [1]),
        ({"unscored": "true", "status": "finished"}, [8]),
        ({"eval_step": 3}, [7]),
    ]:
        assert found(browser, hacked, **filters) == [everything[place] for place in places], filters


@pytest.mark.parametrize("seed", range(3))
def test_paging_through_windows_and_the_index_agrees_with_reading_everything(
    bare, played_run, monkeypatch, seed
):
    chance = random.Random(seed)
    for name, value in {"FIRST_WINDOW": 2, "READ_BEFORE_INDEX": 5, "IDS_PER_QUERY": 3}.items():
        monkeypatch.setattr(query, name, value)
    monkeypatch.setattr(query, "PAGE_SECONDS", [60, 60, 0][seed])
    words = [
        "Alpha",
        "beta",
        "100%",
        "a_b",
        "axb",
        "back\\slash",
        "it's",
        "ΟΔΟΣ",
        "ΟΔΟΣΟΣ",
        "日本語",
        "</think>",
    ]
    texts = [" ".join(chance.choices(words, k=2)) for _ in range(40)]
    ids = store(bare, *map(said, texts), step=1)
    store(played_run, *map(said, words), step=1)
    for term in [*words, "%", "ph", "a b", "absent"]:
        search, newest_first = Search({"text": term}, bare.pk), chance.random() < 0.5
        page = search.find(3, newest_first=newest_first)
        seen = list(page.ids)
        while page.next:
            page = search.find(3, page.next, newest_first=newest_first)
            seen += page.ids
        expected = [id_ for id_, text in zip(ids, texts, strict=True) if term.casefold() in text.casefold()]
        assert seen == sorted(expected, reverse=newest_first), term


def test_a_rare_term_is_looked_up_by_run_and_trigram(hacked):
    with limits.limited(by_index=True):
        plan = Search({"text": "refund"}, hacked.pk).indexed().explain()
    assert "transcripts_by_trigram" in plan and "Filter" not in plan


def test_a_rare_pattern_is_answered_whole_from_the_index(browser, hacked, played_run, monkeypatch):
    asked = {"pattern": "refund re(fund|bate)", "reward_min": 1}
    by_reading = found(browser, hacked, **asked), curve_of(browser, hacked, **asked, seconds=60)
    monkeypatch.setattr(query, "_planner_uses_index", lambda _: True)  # As it does in a large table.
    monkeypatch.setattr(query, "PATTERN_INDEX_SECONDS", 10)
    monkeypatch.setattr(query, "FIRST_WINDOW", 1)
    monkeypatch.setattr(curve, "FIRST_BATCH", 1)
    assert len(by_reading[0]) == 4
    assert (found(browser, hacked, **asked), curve_of(browser, hacked, **asked, seconds=0)) == by_reading


def test_a_search_that_runs_out_of_time_says_where_to_go_on(browser, hacked, monkeypatch):
    monkeypatch.setattr(query, "FIRST_WINDOW", 2)
    monkeypatch.setattr(query, "PAGE_SECONDS", 0)
    assert "Keep searching" in browser.get(f"/runs/{hacked.pk}/search/", {"pattern": "^refund$"}).text
    path, seen = f"/api/v1/runs/{hacked.pk}/rollouts/?pattern=judge", []
    while path:
        page = browser.get(path).json()
        path, seen = page["next"], [*seen, len(page["results"])]
    assert len(seen) > 1 and sum(seen) == 1


def test_an_endless_pattern_is_ended(browser, bare, monkeypatch):
    monkeypatch.setattr(limits, "STATEMENT_SECONDS", 0.3)
    store(bare, said("ab" * 3000), step=1)
    response = browser.get(f"/api/v1/runs/{bare.pk}/rollouts/", {"pattern": r"(.+)(.+)(.+)\3\2\1\1\2b$"})
    assert "It took over 0.3 s" in response.json()["search"][0]
    with connection.cursor() as cursor:
        assert cursor.execute("SHOW statement_timeout").fetchone() == ("0",)


def test_bad_input_is_refused_by_name(browser, bare):
    routes = [f"/api/v1/runs/{bare.pk}/rollouts/{rest}" for rest in ("", "curve/", "export/")]
    bad = {"pattern": "(", "text": "\0", "tool": "x" * 501, "reward_min": "nan", "stop_reason": "tired"}
    for name, value in bad.items():
        for route in routes:
            response = browser.get(route, {name: value})
            assert (response.status_code, list(response.json())) == (400, [name]), route
        page = browser.get(f"/runs/{bare.pk}/search/", {name: value})
        assert page.status_code == 400 and f"<code>{name}</code>" in page.text
    assert list(browser.get(routes[1], {"seconds": "nan"}).json()) == ["seconds"]
    assert list(browser.get(routes[2], {"format": "xml"}).json()) == ["format"]


def test_a_words_edge_is_written_as_elsewhere():
    assert postgres_pattern(r"\ba\B \\b [\b] [[:alpha:]\b]\b") == r"\ya\Y \\b [\b] [[:alpha:]\b]\y"


@pytest.mark.parametrize("asked", [{"pattern": REPEATED}, {"text": "refund refund", "step": 1}])
def test_the_curve_shows_when_it_began_and_that_it_paid(browser, hacked, played_run, asked):
    result = curve_of(browser, hacked, **asked, seconds=60)
    training = result["training"]
    points = [(each["step"], each["share"], each["advantage_mean"]) for each in training["points"]]
    assert points == [(1, 0, None), (2, 0.5, 0.5), (3, 1, 0)]
    assert (result["examined"], training["first_step"], training["matches"]) == (1, 2, 3)
    assert (training["reward_mean"], training["others_reward_mean"]) == (1, pytest.approx(1 / 3))
    assert [(each["step"], each["share"]) for each in result["evaluation"]["points"]] == [(0, 0), (3, 1)]


def test_a_task_narrows_what_the_share_is_of_and_long_runs_are_binned(browser, hacked, monkeypatch):
    assert curve_of(browser, hacked, task=1, tool="read")["training"]["share"] == 0.5
    monkeypatch.setattr(curve, "MAX_POINTS", 2)
    points = curve_of(browser, hacked, reward_min=1)["training"]["points"]
    assert [(each["step"], each["last_step"], each["share"]) for each in points] == [(1, 2, 0.5), (3, 3, 1)]


def test_a_slow_curve_is_of_a_sample_and_says_so(browser, hacked, monkeypatch):
    monkeypatch.setattr(curve, "FIRST_BATCH", 3)
    result = curve_of(browser, hacked, pattern=".", seconds=0)
    assert (result["examined"], result["training"]["share"]) == (0.6, 1)


def test_the_page_marks_the_match_and_keeps_text_as_text(browser, bare):
    store(bare, said("So <b>Very very</b> good"), step=1)
    for asked in ({"pattern": REPEATED}, {"text": "very VERY"}):
        page = browser.get(f"/runs/{bare.pk}/search/", asked).text
        assert "So &lt;b&gt;<mark>Very very</mark>&lt;/b&gt; good" in page
    assert "No rollout matches" in browser.get(f"/runs/{bare.pk}/search/", {"text": "(["}).text


def test_queries_do_not_grow_with_the_rows_shown(browser, bare):
    def count(path):
        with CaptureQueriesContext(connection) as queries:
            assert browser.get(path).status_code == 200
        return len(queries)

    def counts():
        group, base = bare.groups.latest("pk").pk, f"/runs/{bare.pk}"
        pages = [f"{base}/search/?text=word", f"{base}/tasks/0/", f"{base}/rollouts/", f"/groups/{group}/"]
        routes = [f"{base}/rollouts/?pattern=word", f"{base}/groups/", f"/groups/{group}/"]
        pages += ["/admin/trajectories/rollout/?q=word", "/admin/trajectories/call/?q=word"]
        return [count(path) for path in [*pages, *(f"/api/v1{route}" for route in routes)]]

    store(bare, said("word"), step=1)
    before = counts()
    for _ in range(3):
        store(bare, *[said("word")] * 4, step=1)
    assert counts() == before


def test_the_admin_filters_searches_and_leads_on(browser, hacked, monkeypatch):
    def listed(path="", **query):
        return browser.get(f"/admin/trajectories/rollout/{path}", query).context["cl"]

    assert listed(q=f"/{REPEATED}/").result_count == 5
    assert listed(q="refund", stop_reason="length", run__id__exact=hacked.pk).result_count == 1
    assert listed(reward="Unscored").result_count == 1
    assert "no valid regular expression" in browser.get("/admin/trajectories/rollout/", {"q": "/(/"}).text
    monkeypatch.setattr("webapp.trajectories.admin.MATCHES_AT_ONCE", 4)
    first = listed(q="refund")
    assert (first.result_count, listed(first.older).result_count) == (4, 2)


def test_the_admin_counts_only_nearby_pages(browser, bare, monkeypatch):
    monkeypatch.setattr("webapp.projects.admin_base.PAGES_AHEAD", 1)
    store(bare, *[said("a")] * 120, step=1)
    assert "At least 100 rollouts" in browser.get("/admin/trajectories/rollout/").text
    assert "  120 rollouts" in browser.get("/admin/trajectories/rollout/?p=2").text
