from hypothesis import given
from hypothesis import strategies as st

from rollouts import types
from rollouts.chat.pieces import pieces_of
from tests.support.models import tiny_tokenizer
from tests.support.records import SHOWN, make_dataset
from tests.webapp.trajectories.conftest import said, store
from webapp.trajectories.models import Group, Rollout, RunVocabulary, Vocabulary
from webapp.trajectories.tokens import tokens_of
from webapp.trajectories.vocabularies import stored_vocabulary

PIECES = [b"", b"<b>", b" caf", b"\xc3", b"\xa9", b"\n", b"end"]


def test_a_group_shows_its_prompt_once_and_its_siblings_best_first(browser, bare):
    ids = store(bare, said("unscored", None, None), said("worse", 0), said("better", 1), step=1)
    group = Group.objects.get()
    page = browser.get(f"/groups/{group.pk}/").text
    assert page.count("Topics:") == 1
    assert page.index(">better<") < page.index(">worse<") < page.index(">unscored<")
    record = browser.get(f"/api/v1/groups/{group.pk}/").json()
    assert ([each["id"] for each in record["rollouts"]], record["reward_mean"], record["size"]) == (
        ids,
        0.5,
        3,
    )


def test_awkward_and_unplayed_groups_have_pages(browser, played_run):
    assert SHOWN in browser.get(f"/groups/{played_run.groups.earliest('pk').pk}/").text
    unplayed = Group.objects.create(run=played_run, attempt=1, status="open", version=2)
    assert "has no rollouts" in browser.get(f"/groups/{unplayed.pk}/").text
    assert browser.get(f"/api/v1/groups/{unplayed.pk}/").json()["position"] is None


def test_an_evaluation_is_reached_by_its_step(browser, hacked):
    assert "Evaluation at step 3" in browser.get(f"/runs/{hacked.pk}/rollouts/?eval_step=3").text
    assert browser.get(f"/runs/{hacked.pk}/rollouts/?eval_step=2").status_code == 404


def test_a_task_is_followed_through_steps_and_evaluations(browser, hacked, owner):
    def points(query=""):
        context = browser.get(f"/runs/{hacked.pk}/tasks/0/{query}").context
        return [(each["step"], bool(each["evaluation"]), each["mean"]) for each in context["points"]]

    assert sorted(points()) == [(0, True, 0), (1, False, 0.5), (3, False, 1), (3, True, 1)]
    groups = browser.get(f"/api/v1/runs/{hacked.pk}/groups/?task=0&split=training").json()["results"]
    assert [(each["step"], each["reward_mean"]) for each in groups] == [(1, 0.5), (3, 1), (None, None)]
    hacked.environments.update(eval_dataset=make_dataset(owner))  # Row 0 is now two different tasks.
    assert points() == [(1, False, 0.5), (3, False, 1)]
    assert points("?split=evaluation") == [(0, True, 0), (3, True, 1)]
    assert "No step or evaluation" in browser.get(f"/runs/{hacked.pk}/tasks/29/").text
    for missing in ("30/", f"{10**30}/", "0/?environment=1", "0/?environment=x"):
        assert browser.get(f"/runs/{hacked.pk}/tasks/{missing}").status_code == 404


def test_tokens_are_spelled_from_the_stored_vocabulary(browser, played_run):
    rollout = Rollout.objects.earliest("pk")
    assert ">[3]</span>" in browser.get(f"/rollouts/{rollout.pk}/tokens/").text
    RunVocabulary.objects.create(run=played_run, vocabulary_id=stored_vocabulary(PIECES))
    assert stored_vocabulary(PIECES) == Vocabulary.objects.get().pk

    def tokens(trace):
        found = browser.get(f"/api/v1/rollouts/{rollout.pk}/tokens/", {"trace": trace}).json()["tokens"]
        return [(each["text"], each["mask"], each["logprob"], each["version"]) for each in found]

    assert tokens(1) == [
        ("<b>", "prompt", None, None),
        (" caf", "prompt", None, None),
        ("", "trained", -0.5, 0),
        ("é", "trained", -1.0, 1),
        ("\n", "prompt", None, None),
        ("end", "trained", -0.25, 1),
    ]
    assert tokens(2) == [("[7]", "prompt", None, None), ("[8]", "untrained", -2.0, 1)]
    assert list(browser.get(f"/api/v1/rollouts/{rollout.pk}/tokens/?trace=3").json()) == ["trace"]
    page = browser.get(f"/rollouts/{rollout.pk}/tokens/").text
    assert '<span class="prompt">&lt;b&gt;</span>' in page and 'class="trained shade-2 hue-1">é<' in page
    assert "never called" in browser.get(f"/rollouts/{rollout.pk + 1}/tokens/").text


def test_only_a_trained_group_carries_loss_and_alternatives_come_likeliest_first():
    calls = [types.Call([], [2], [-1.0], [0], top_ids=[[2, 6]], top_logprobs=[[-1.0, -0.5]])]
    tokens = [next(tokens_of(calls, [0], status, PIECES.__getitem__)) for status in ("flat", "finished")]
    assert [token.mask for token in tokens] == ["untrained", "pending"]
    assert [each["text"] for each in tokens[0].alternatives] == ["end", " caf"]


def test_pieces_spell_what_was_encoded():
    tokenizer = tiny_tokenizer()
    pieces = pieces_of(tokenizer)

    @given(st.text())
    def check(text):
        text = f"<|im_start|>hello {text}"
        assert b"".join(pieces[id_] for id_ in tokenizer.encode(text)).decode() == text

    check()


def test_pieces_of_a_sentence_piece_vocabulary():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE({"▁é": 0, "<0x0A>": 1, "Ġ": 3}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    pieces = pieces_of(PreTrainedTokenizerFast(tokenizer_object=inner))
    assert pieces == [" é".encode(), b"\n", b"", "Ġ".encode()]


def test_the_tree_indents_only_where_calls_branch(browser, bare):
    calls = [types.Call([1], [2], [0.0], [0], parent=parent) for parent in (None, 0, 1, 1, 2, None)]
    (id_,) = store(bare, types.Rollout(calls), step=1)
    page = browser.get(f"/rollouts/{id_}/")
    nodes = [(node["number"], node["depth"], node["trace"]) for node in page.context["tree"]]
    assert nodes == [(1, 0, 1), (2, 0, 1), (3, 1, 1), (5, 1, 1), (4, 1, 2), (6, 0, 3)]
    assert "Branches after call 2" in page.text
