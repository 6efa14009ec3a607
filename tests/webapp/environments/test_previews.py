import html
import json
import re

import pytest
import yaml

from rollouts.errors import CoppiceError
from tests.support.chat_templates import templated
from tests.support.scripted import TOKENIZER
from webapp.environments import lengths
from webapp.environments.models import PromptPreview
from webapp.execution.kinds import prompt_preview
from webapp.jobs.lease import Lease
from webapp.launching.outline import clone_of
from webapp.launching.run_files import write_run_file
from webapp.runs.models import Run
from webapp.workers.release import release

TEXTS = ["<b>hello", *("red " * count for count in (1, 2, 3, 30, 200))]
TOOLS = 'def add(left: int, right: int) -> int:\n    """Adds."""\n    return left + right\n'


def rendered(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def environment(api, stored):
    training, held_out = (
        stored([{"prompt": text} for text in TEXTS]),
        stored([{"prompt": "a"}, {"prompt": None}]),
    )
    return api.create("environments/", name="words", dataset=training.pk, eval_dataset=held_out.pk)["id"]


@pytest.fixture
def previewed(api, environment, tiny_model):
    """The result of a preview that runs in this process."""

    def previewed(**body):
        pk = api.create("prompt-previews/", **{"environment": environment, "model": str(tiny_model), **body})[
            "id"
        ]
        prompt_preview.perform(Lease.take(PromptPreview, pk), [{}])
        release(PromptPreview.objects.get(pk=pk), "succeeded")
        return api.get(f"prompt-previews/{pk}/").json()["result"]

    return previewed


def test_it_counts_the_templates_tokens_and_what_would_not_fit(previewed, browser, environment):
    counts = [len(TOKENIZER.encode(rendered(text))) for text in TEXTS]
    # The longest prompt fills the context, and the next leaves one token too few.
    result = previewed(context_length=counts[5], max_tokens=counts[5] - counts[4] + 1)
    training, held_out = result["training"], result["held_out"]
    assert (training["too_long"], training["too_long_rows"], training["cramped"]) == (1, [5], 1)
    assert (training["tokens"]["min"], training["tokens"]["max"]) == (min(counts), max(counts))
    for bar in training["histogram"]:
        assert bar["rows"] == sum(bar["from"] <= count <= bar["to"] for count in counts)
    assert training["examples"][0] == {
        "which": "first",
        "task": 0,
        "tokens": counts[0],
        "text": rendered(TEXTS[0]),
        "images": [],
    }
    assert [failure["task"] for failure in held_out["failures"]] == [1]

    page = browser.get(f"/environments/{environment}/preview/").text
    assert all(
        text in page for text in ("1 prompt does not fit", "&lt;b&gt;hello", "1 row cannot be rendered")
    )


def test_the_schemas_of_tools_count(api, previewed, environment):
    api.patch(f"environments/{environment}/", {"provider": {"kind": "tools", "code": TOOLS}})
    result = previewed()
    assert result["context_length"] == 2048 and '"name": "add"' in result["training"]["examples"][0]["text"]


def test_tools_are_asked_for_in_the_format_that_is_chosen(api, previewed, browser, environment):
    api.patch(f"environments/{environment}/", {"provider": {"kind": "tools", "code": TOOLS}})
    generic, own = (
        previewed(chat_template=templated("gemma4").chat_template, **chosen)["training"]["examples"][0][
            "text"
        ]
        for chosen in ({"tool_call_format": "generic"}, {})
    )
    assert "<tool_call>" in generic and "<tool_call>" not in own and "add" in own
    assert " selected>" not in browser.get(f"/environments/{environment}/preview/").text.partition("<main")[2]


def test_it_says_how_many_it_measured_when_time_runs_out(previewed, monkeypatch):
    monkeypatch.setattr(lengths, "MEASURING_SECONDS", -1)
    training = previewed()["training"]
    assert (training["rows"], training["measured"]) == (6, 1)


def test_a_missing_model_is_named(previewed, tmp_path):
    with pytest.raises(CoppiceError, match="the worker has no such folder"):
        previewed(model=str(tmp_path / "absent"))


def test_the_page_queues_one_and_follows_it(browser, environment):
    path = f"/environments/{environment}/preview/"
    assert "See what the model will see" in browser.get(path).text
    refused = browser.post(path, {"model": "m", "max_tokens": "64", "context_length": "64"})
    assert refused.status_code == 400 and "below the context length" in refused.text
    page = browser.post(path, {"model": "m"}, follow=True).text
    assert f'hx-get="{path}"' in page and f'data-status="{PromptPreview.objects.get().status}"' in page


def test_it_uses_the_chat_template_and_variables_that_are_typed(previewed, browser, environment, tiny_model):
    template = " {{ mood }}:\n{{ messages[0].content }}{{ eos_token }}"
    result = previewed(chat_template=template, chat_template_kwargs={"mood": "calm", "mod": 1})
    assert result["training"]["examples"][0]["text"] == " calm:\n<b>hello<|im_end|>"
    url = f"/environments/{environment}/preview/"
    page = browser.get(url).text
    assert "never reads <code>mod</code>" in page and "&quot;mood&quot;: &quot;calm&quot;" in page

    typed = {"model": str(tiny_model), "chat_template": template.replace("\n", "\r\n")}
    for wrong, why in (("{", "not valid JSON"), ('{"tools": 1}', "belongs to apply_chat_template")):
        page = browser.post(url, typed | {"chat_template_kwargs": wrong})
        assert page.status_code == 400 and why in page.text
    assert browser.post(url, typed | {"chat_template_kwargs": '{"mood": "wild"}'}).status_code == 302
    latest = PromptPreview.objects.latest("id")
    assert (latest.chat_template, latest.chat_template_kwargs) == (template, {"mood": "wild"})


def test_the_example_of_variables_can_be_typed_as_it_is_shown(browser, environment):
    for url in ("/runs/new/", f"/environments/{environment}/preview/"):
        example = re.search(r"chat template, such as <code>(.*?)</code>", browser.get(url).text)[1]
        assert json.loads(html.unescape(example)) == {"enable_thinking": False}


def test_the_launch_form_and_its_run_file_carry_the_chat_settings(api, browser, stored, tiny_model):
    template = "{% for m in messages %}\n  {{ m.content }}\n{% endfor %}\n"
    typed = {
        "environment": api.create(
            "environments/",
            name="scored",
            dataset=stored([{"prompt": "a"}]).pk,
            rewards=[{"kind": "regex", "pattern": "a"}],
        )["id"],
        "config.model": str(tiny_model),
        "config.chat_template": template.replace("\n", "\r\n"),
        "config.chat_template_kwargs": '{"enable_thinking": false}',
    }
    assert browser.get("/runs/new/").text.count('name="config.chat_template"') == 1
    page = browser.post("/runs/new/", typed | {"config.chat_template_kwargs": '{"tokenize": true}'})
    assert page.status_code == 400 and "belongs to apply_chat_template" in page.text
    assert browser.post("/runs/new/", typed).status_code == 302
    expected = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": False}}
    assert expected.items() <= Run.objects.get().config.items()
    assert expected.items() <= yaml.safe_load(write_run_file(clone_of(Run.objects.get())))["config"].items()
