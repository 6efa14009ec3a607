import io
import zipfile

import pytest

from tests.support.instance import ENDED
from tests.support.waiting import wait_until


@pytest.mark.full
def test_a_lora_checkpoint_is_exported_merged_and_evaluated(instance, environment, tiny_model, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    run = instance.launch(environment, tiny_model, lora={"rank": 4}, optimizer={"learning_rate": 0.02})
    instance.wait_for(run, "succeeded")
    checkpoint = instance.results(f"runs/{run}/checkpoints/")[-1]
    export = instance.post(f"checkpoints/{checkpoint['id']}/exports/", format="merged")
    path = f"exports/{export['id']}/"
    evaluation = instance.post(
        "runs/", name="again", kind="evaluation", environment=environment, checkpoint=checkpoint["id"]
    )["id"]

    wait_until(lambda: instance.get(path)["status"] in ENDED, 120, lambda: instance.get(path))
    download = instance.api.get(f"{path}download/")
    assert download.status_code == 200, instance.get(path)["error"]
    zipfile.ZipFile(io.BytesIO(download.content)).extractall(tmp_path)
    [config] = tmp_path.rglob("config.json")
    merged, adapted, base = (
        AutoModelForCausalLM.from_pretrained(folder)(torch.arange(3, 20)[None]).logits
        for folder in (config.parent, checkpoint["path"], tiny_model)
    )
    assert torch.allclose(merged, adapted, atol=1e-3)
    assert not torch.allclose(merged, base, atol=1e-2)

    instance.wait_for(evaluation, "succeeded")
    [result] = instance.results(f"runs/{evaluation}/evals/")
    assert result["tasks"] == 4
    assert result["reward_mean"] == pytest.approx(instance.results(f"runs/{run}/evals/")[-1]["reward_mean"])
