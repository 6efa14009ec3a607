import re

from django.core.files.uploadedfile import SimpleUploadedFile

from tests.support.records import REWARD, SHOWN
from tests.webapp.pages.html_forms import fields_of
from webapp.environments.models import Dataset, Environment
from webapp.environments.services import Draft, create_environment

EVERY_REWARD = [
    {"kind": "python", "code": f"\n{REWARD}", "weight": 0.5, "timeout": 5},
    {"kind": "exact_match", "column": "label", "ignore_case": True},
    {"kind": "regex", "pattern": " (yes|no) "},
    {"kind": "math", "column": "label"},
    {"kind": "think_format", "weight": 0},
    {"kind": "json_schema", "json_schema": {"anyOf": [{"type": "object"}], "default": None}},
    {"kind": "length_penalty", "free_tokens": 0, "max_tokens": 9},
    {
        "kind": "judge",
        "url": "http://127.0.0.1:1/v1",
        "model": "m",
        "rubric": "Is it\n</textarea>{{ label }}?",
    },
    {"kind": "group_judge", "url": "http://127.0.0.1:1/v1", "model": "m"},
    {
        "kind": "reward_model",
        "model": "a/b",
        "revision": "1" * 40,
        "class_label": "1",
        "overlong": "keep_end",
    },
]


def test_an_upload_is_named_after_its_file(browser, owner):
    response = browser.post("/datasets/new/", {"file": SimpleUploadedFile("sums.csv", b"q,a\n1+1,2\n")})
    assert response.url == f"/datasets/{Dataset.objects.get(name='sums').pk}/"
    assert "sums" in browser.get("/datasets/").text


def test_a_bad_upload_names_the_line_and_keeps_the_name(browser, owner):
    file = SimpleUploadedFile("bad.jsonl", b'{"q": 1}\n{"q": \n{"q": 3}\n')
    response = browser.post("/datasets/new/", {"name": "mine", "file": file})
    assert response.status_code == 400
    assert re.search(r'id="file-problems"><p>Line \d', response.text)
    assert 'value="mine"' in response.text
    assert "Choose a file" in browser.post("/datasets/new/").text


def test_rows_are_paged_and_stay_text(browser, questions):
    first, second = (browser.get(f"/datasets/{questions.pk}/", {"page": page}).text for page in ("junk", 2))
    assert SHOWN in first
    assert "question 29" in second and "question 29" not in first


def test_the_new_form_needs_only_a_name(browser, questions):
    fields = fields_of(browser.get("/environments/new/"))
    browser.post("/environments/new/", fields | {"name": "starter"})
    spec = Environment.objects.get().revision.spec
    assert spec["prompt"]["user"] == "{{ text }}"
    assert "task['label']" in spec["rewards"][0]["code"]
    assert "\r" not in spec["rewards"][0]["code"]


def test_every_kind_of_setting_survives_the_edit_form(browser, questions, owner):
    spec = {
        "prompt": {"system": "  Be brief.\n", "user": "{{ text }}"},
        "provider": {"kind": "tools", "code": "def add(a, b):\n    return a + b\n", "max_turns": 3},
        "rewards": EVERY_REWARD,
        "hidden_columns": ["label"],
    }
    environment = create_environment(Draft(name="all", dataset=questions, spec=spec), user=owner)
    path = f"/environments/{environment.pk}/edit/"
    assert "Saved as revision 1" in browser.post(path, fields_of(browser.get(path)), follow=True).text


def test_an_edit_makes_a_revision_and_the_old_one_stays_readable(browser, routing):
    path = f"/environments/{routing.pk}/"
    browser.post(f"{path}edit/", fields_of(browser.get(f"{path}edit/")) | {"prompt.system": "Sort it."})
    assert "Sort it." in browser.get(path).text
    assert "Sort it." not in browser.get(path, {"revision": 1}).text
    assert browser.get(path, {"revision": 3}).status_code == 404
    assert "Revision 2" in browser.get("/environments/").text


def test_a_problem_finds_its_reward_after_another_was_removed(browser, questions):
    typed = {
        "name": "mine",
        "dataset": str(questions.pk),
        "prompt.user": "{{ text }}",
        "rewards.1.kind": "think_format",
        "rewards.4.kind": "python",
        "rewards.4.code": "def reward(:\r\n  pass",
        "rewards.4.timeout": "soon",
    }
    response = browser.post("/environments/new/", typed)
    assert response.status_code == 400
    assert 'rewards.4.code-problems"><p>The code does not compile: line 1' in response.text
    assert response.text.count('<details class="more" open>') == 1
    assert typed.items() <= fields_of(response).items()
    assert not Environment.objects.exists()


def test_bad_json_and_a_missing_column_are_named(browser, questions):
    typed = {"name": "mine", "dataset": questions.pk, "prompt.user": "{{ txet }}"}
    assert "Did you mean &#x27;text&#x27;?" in browser.post("/environments/new/", typed).text
    typed |= {"rewards.0.kind": "json_schema", "rewards.0.json_schema": "{oops"}
    assert 'json_schema-problems"><p>This is not valid JSON' in browser.post("/environments/new/", typed).text
