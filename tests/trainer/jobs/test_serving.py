import shutil

from tests.support.models import save_tiny_model
from tests.support.training import train
from trainer.jobs.serving import open_served


async def test_a_base_model_that_has_gone_does_not_take_the_checkpoint_with_it(tmp_path):
    run = await train(save_tiny_model(tmp_path / "model"), tmp_path, steps=1)
    shutil.rmtree(tmp_path / "model")
    body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
    async with open_served(run.config, run.store.checkpoints[1]) as served:
        refused = await served.answer("chat/completions", {**body, "model": "base"})
        assert refused.status == 424 and "no such folder" in refused.text
        assert (await served.answer("chat/completions", body)).status == 200
