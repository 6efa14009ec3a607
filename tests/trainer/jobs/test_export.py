import zipfile

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts import CoppiceError
from rollouts.modeling.loading import load_module
from tests.support.models import CHATML
from tests.support.training import train
from trainer.algorithm.packing import Path as TreePath
from trainer.jobs.export import export_checkpoint

IDS = list(range(20, 40))


def export(run, folder, merged):
    export_checkpoint(
        run.store.checkpoints[3], folder / "model.zip", merged=merged, card="Card", report=print
    )
    zipfile.ZipFile(folder / "model.zip").extractall(folder / "unpacked")
    return folder / "unpacked"


@pytest.mark.parametrize(("lora", "merged"), [(None, True), ({"rank": 4}, True), ({"rank": 4}, False)])
async def test_an_export_gives_the_trained_logprobs_and_not_the_base_models(
    tiny_model, tmp_path, lora, merged
):
    run = await train(tiny_model, tmp_path, lora=lora)
    await run.save()
    folder, policy = export(run, tmp_path, merged), run.learner.models.policy
    trained = policy.logits(policy.hidden(IDS, [TreePath(torch.arange(len(IDS)).numpy(), 0)])).log_softmax(-1)
    exported, base = (
        AutoModelForCausalLM.from_pretrained(each)(torch.tensor([IDS])).logits[0].log_softmax(-1)
        for each in (folder, tiny_model)
    )
    assert (exported - trained).abs().max() < 1e-4 and (base - trained).abs().max() > 0.1
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHATML
    files = {path.name for path in folder.iterdir()}
    assert (
        "model.safetensors" if merged else "adapter_model.safetensors"
    ) in files and "optimizer.pt" not in files
    assert (folder / "README.md").read_text() == "Card"


async def test_a_merge_that_loses_the_adapter_is_not_offered(tiny_model, tmp_path, monkeypatch):
    run = await train(tiny_model, tmp_path, lora={"rank": 4})
    monkeypatch.setattr("trainer.jobs.export.load_module", lambda _, name: load_module(tiny_model, name))
    with pytest.raises(CoppiceError, match="logprobs differ"):
        export(run, tmp_path, merged=True)
    assert not (tmp_path / "model.zip").exists()
