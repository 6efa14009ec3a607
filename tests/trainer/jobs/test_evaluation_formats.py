"""The format in which an evaluation holds a checkpoint's weights."""

import pytest
import torch

from rollouts.collection.mixture import Source
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from tests.support.checkpoints import save_checkpoint
from tests.support.families import load_plain, save_family
from tests.support.training import ROWS, environment
from trainer.config import EvaluationConfig
from trainer.jobs.evaluation import run_evaluation
from trainer.sampling import engines
from trainer.store.memory import MemoryStore


@pytest.mark.parametrize(
    ("as_model", "asked", "dtype"),
    [(False, "auto", torch.float32), (True, "auto", torch.float32), (False, "nf4", torch.uint8)],
)
async def test_trained_weights_are_rounded_only_on_request(as_model, asked, dtype, tmp_path, monkeypatch):
    base, saved, loaded = save_family(tmp_path / "base", "llama3"), tmp_path / "checkpoint", []
    save_checkpoint(saved, load_plain(base), base)
    load = engines.load_frozen
    monkeypatch.setattr(engines, "load_frozen", lambda *given: loaded.append(load(*given)) or loaded[-1])
    monkeypatch.setattr("trainer.learner.models.prefers_bfloat16", lambda _: True)
    settings = {"precision": "float32", "base_weights": asked, "eval": {"max_tokens": 2}}
    config = parse(EvaluationConfig, {"model": str(saved if as_model else base), **settings})
    sources = [Source("words", spec := environment(), Tasks("words", ROWS, spec), None)]
    await run_evaluation(config, sources, store := MemoryStore(), None if as_model else saved)
    assert store.evaluations[0].tasks and loaded[0].layers[0].mlp.up_proj.weight.dtype == dtype
