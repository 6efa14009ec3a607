import pytest

from rollouts.errors import CoppiceError
from tests.support.scripted import TOKENIZER
from webapp.environments import lengths
from webapp.environments.models import PromptPreview
from webapp.execution.kinds import prompt_preview
from webapp.jobs.lease import Lease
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
