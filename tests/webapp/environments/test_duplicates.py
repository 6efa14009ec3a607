import html
import re

import numpy as np
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from webapp.environments.models import Dataset
from webapp.environments.subsets import choose_held_out

TEXTS = ["Where is it?", "Café <b>", "  where IS\xa0it? ", "Other", "Cafe\u0301 <b>", "Where is it?"]


@pytest.fixture
def training(stored):
    return stored([{"id": at, "text": text, "label": at % 2} for at, text in enumerate(TEXTS)], "training")


@pytest.fixture
def held_out(api):
    return api.upload(b"Label,Text\n0,New\n1,other\n0,OTHER\n", name="held out").json()["id"]


@pytest.fixture
def environment(api, training, held_out):
    body = {"dataset": training.pk, "eval_dataset": held_out, "prompt": {"user": "{{ text }}"}}
    return api.create("environments/", name="routing", **body)["id"]


def ids_in(api, dataset):
    rows = api.results(f"datasets/{dataset}/rows/", page_size=1000)
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return [row["data"]["id"] for row in rows]


def test_duplicates_differ_only_in_case_spacing_and_unicode_form(api, training):
    path = f"datasets/{training.pk}/duplicates/"
    found = api.get(path).json()
    assert (found["columns"], found["other"], found["row_count"], found["task_count"]) == (
        ["text"],
        None,
        3,
        2,
    )
    assert [match["rows"] for match in found["matches"]] == [[0, 2, 5], [1, 4]]
    assert api.get(path, {"offset": 1}).json()["matches"][0]["rows"] == [1, 4]
    by_both = api.get(path, {"columns": ["text", "label"]}).json()
    assert [match["rows"] for match in by_both["matches"]] == [[0, 2]]
    assert "no column 'txet'" in api.get(path, {"columns": "txet"}).json()["columns"][0]
    assert list(api.get(path, {"other": 0}).json()) == ["other"]


def test_a_final_answer_is_no_part_of_a_conversations_prompt(api, stored):
    asked = {"role": "user", "content": "Hi"}
    rows = [
        [asked],
        [{"content": "hi", "role": "user", "name": None}, {"role": "assistant", "content": "Yes"}],
    ]
    dataset = stored([{"messages": messages} for messages in [*rows, [asked, asked]]])
    assert [match["rows"] for match in api.get(f"datasets/{dataset.pk}/duplicates/").json()["matches"]] == [
        [0, 1]
    ]


def test_an_environment_compares_what_its_prompt_reads(api, environment):
    def counts():
        return {name: each["row_count"] for name, each in api.get(path).json().items()}

    path = f"environments/{environment}/data-check/"
    assert counts() == {"training": 3, "held_out": 1, "overlap": 2}
    assert api.get(path).json()["overlap"]["matches"] == [
        {"count": 2, "rows": [1, 2], "other_count": 1, "other_rows": [3]}
    ]
    api.patch(f"environments/{environment}/", {"prompt": {"user": "{{ text }} {{ row['label'] }}"}})
    assert counts() == {"training": 1, "held_out": 0, "overlap": 1}
    api.patch(f"environments/{environment}/", {"prompt": {"user": "{{ text }}", "assistant": "{{ label }}"}})
    assert counts() == {"training": 3, "held_out": 1, "overlap": 2}


def test_a_copy_leaves_out_duplicates_or_overlap(api, training, held_out):
    path = f"datasets/{training.pk}/deduplicate/"
    copy = api.create(path)
    assert (copy["name"], ids_in(api, copy["id"])) == ("training (no duplicates)", [0, 1, 3])
    assert ids_in(api, api.create(path, other=held_out)["id"]) == [0, 1, 2, 4, 5]
    assert api.post(f"datasets/{copy['id']}/deduplicate/", {}).status_code == 409
    assert api.post(path, {"other": training.pk}).status_code == 409


@pytest.mark.parametrize(
    ("row", "tasks"),
    [
        (lambda at: {"review": f"The film number {at % 25} was long.", "sentiment": f"s{at // 25}"}, 25),
        (lambda at: {"instruction": f"Do thing {at % 2}.", "body": f"Letter {at}", "output": "a" * at}, 100),
        (lambda at: {"question": f"Why {at % 5}?", "response": f"Because of reason {at}."}, 5),
    ],
    ids=["other-labels", "two-instructions", "many-answers"],
)
def test_a_split_keeps_a_task_on_one_side_whatever_its_columns_are_called(api, stored, row, tasks):
    made = api.create(f"datasets/{stored([{'id': at, **row(at)} for at in range(100)]).pk}/split/", size=0.2)
    training, held_out = (ids_in(api, made[side]["id"]) for side in ("training", "held_out"))
    assert len(held_out) == 20 and not {at % tasks for at in training} & {at % tasks for at in held_out}


def test_a_split_is_seeded_and_keeps_duplicates_together(api, stored):
    dataset = stored([{"id": at, "text": f"task {at % 70}"} for at in range(100)])

    def split(**body):
        made = api.create(f"datasets/{dataset.pk}/split/", **body)
        assert made["training"]["held_out"] == made["held_out"]["id"]
        return ids_in(api, made["training"]["id"]), ids_in(api, made["held_out"]["id"])

    training, held_out = split(size=0.2, seed=1)
    assert len(held_out) == 20 and sorted(training + held_out) == list(range(100))
    assert training == sorted(training) and not {at % 70 for at in training} & {at % 70 for at in held_out}
    assert split(size=20, seed=1)[1] == held_out != split(size=20, seed=2)[1]


@given(st.lists(st.integers(0, 12), min_size=2).filter(lambda tasks: len(set(tasks)) > 1), st.data())
def test_no_task_is_on_both_sides_and_neither_is_empty(tasks, data):
    wanted, array = data.draw(st.integers(1, len(tasks) - 1)), np.array(tasks, np.uint64)
    chosen = choose_held_out(array, wanted, data.draw(st.integers(0, 99)))
    assert chosen.any() and not chosen.all() and not set(array[chosen]) & set(array[~chosen])
    assert chosen.sum() <= wanted or len(set(array[chosen])) == 1


@pytest.mark.parametrize(
    "body",
    [
        *({"size": size} for size in (0, -1, 3, 1.5, 0.99, "nan", "1e999")),
        {"seed": -1},
        {"columns": ["same"]},
    ],
)
def test_an_impossible_split_makes_nothing(api, stored, body):
    dataset = stored([{"text": text, "same": 1} for text in "abc"])
    response = api.post(f"datasets/{dataset.pk}/split/", body)
    assert (response.status_code, list(response.json()), Dataset.objects.count()) == (400, list(body), 1)


def test_pages_flag_them_and_lead_to_the_rows(browser, training, held_out, environment):
    assert "3 rows of training repeat an earlier one" in browser.get(f"/datasets/{training.pk}/").text
    for path in (f"/datasets/{training.pk}/", f"/datasets/{held_out}/", f"/environments/{environment}/"):
        page = browser.get(path).text
        assert "2 of the 3 held-out rows in held out are also in training" in page
    link = html.unescape(re.search(r'href="([^"]+)">See the overlap', page)[1])
    assert all(f">{text}<" in browser.get(link).text for text in ("other", "OTHER", "Other"))
    assert "held out (no overlap)" in browser.post(link, follow=True).text
    assert "Café &lt;b&gt;" in browser.get(f"/datasets/{training.pk}/duplicates/").text
    for query in ("columns=%00", "other=x", "columns=absent"):
        assert browser.get(f"/datasets/{training.pk}/duplicates/?{query}").status_code == 400


def test_a_split_from_the_page_fills_a_new_environment(browser, training):
    path = f"/datasets/{training.pk}/split/"
    assert browser.post(path, {"size": "a third"}).status_code == 400
    made = browser.post(path, {"size": "2", "columns": ["text"]}, follow=True).context["dataset"]
    form = browser.get("/environments/new/", {"dataset": made.pk}).context["form"]
    assert form.own["eval_dataset"].text == str(made.held_out_id)


def test_the_duplicates_page_makes_no_query_for_each_set(browser, stored):
    def count(tasks):
        dataset = stored([{"text": at % tasks} for at in range(3 * tasks)])
        with CaptureQueriesContext(connection) as queries:
            assert len(browser.get(f"/datasets/{dataset.pk}/duplicates/").context["sets"]) == tasks
        return len(queries)

    assert count(2) == count(20)
