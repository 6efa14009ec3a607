import json
import re
import shutil

from tests.support.models import save_tiny_model
from tests.support.scripted import TOKENIZER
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


async def test_a_served_checkpoint_stops_at_a_stop_string_and_is_shown_the_schema(tiny_model, tmp_path):
    run = await train(tiny_model, tmp_path, steps=1)
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    body = {"messages": [{"role": "user", "content": "hello"}], "response_format": shape}
    body |= {"max_tokens": 40, "seed": 0, "return_token_ids": True}
    async with open_served(run.config, run.store.checkpoints[1]) as served:
        whole = json.loads((await served.answer("chat/completions", body)).text)
        ids, text = whole["choices"][0]["token_ids"], whole["choices"][0]["message"]["content"]
        stop = re.search("[a-z]{2}", text)[0]
        [choice] = json.loads((await served.answer("chat/completions", {**body, "stop": stop})).text)[
            "choices"
        ]
    assert '{"type": "integer"}' in TOKENIZER.decode(whole["prompt_token_ids"])
    end = next(count for count in range(len(ids)) if stop in TOKENIZER.decode(ids[:count]))
    assert (choice["token_ids"], choice["finish_reason"]) == (ids[:end], "stop")
    assert choice["message"]["content"] == text.partition(stop)[0]
