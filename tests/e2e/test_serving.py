"""A checkpoint behind an OpenAI-compatible URL, through a real worker."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.waiting import wait_until

QUESTION = [{"role": "user", "content": "name a colour"}]


def greedy(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        row = AutoModelForCausalLM.from_pretrained(folder).generate(
            **prompt, max_new_tokens=6, do_sample=False
        )[0]
    return row[prompt["input_ids"].shape[1] :].tolist()


@pytest.mark.full
def test_checkpoints_are_ranked_and_one_is_served_beside_its_base(instance, environment, tiny_model):
    often = {"eval": {"every": 1}, "checkpoints": {"every": 1}, "optimizer": {"learning_rate": 0.02}}
    run = instance.launch(environment, tiny_model, **often)
    instance.wait_for(run, "succeeded")
    ranked = instance.results(f"runs/{run}/checkpoints/", order="best", page_size=2)
    rewards = {each["step"]: each["reward_mean"] for each in instance.results(f"runs/{run}/evals/")}
    assert [each["reward_mean"] for each in ranked] == sorted(
        (rewards[step] for step in (1, 2, 3)), reverse=True
    )

    with instance.starting_no_job():
        endpoint = instance.post("endpoints/", checkpoint=ranked[0]["id"])
        client = openai.OpenAI(base_url=endpoint["url"], api_key=instance.token, max_retries=0)
        with pytest.raises(openai.InternalServerError, match="not ready"):
            client.chat.completions.create(model="trained", messages=QUESTION)
    assert instance.post("endpoints/", checkpoint=ranked[0]["id"], idle_minutes=None)["id"] == endpoint["id"]
    path = f"endpoints/{endpoint['id']}/"
    wait_until(lambda: instance.get(path)["is_ready"], 120, lambda: instance.get(path))

    def chat(model="trained", **options):
        options = {"temperature": 0, "max_tokens": 6, "extra_body": {"return_token_ids": True}, **options}
        return client.chat.completions.create(model=model, messages=QUESTION, **options)

    assert [model.id for model in client.models.list()] == ["trained", "base"]
    assert chat().choices[0].token_ids == greedy(ranked[0]["path"])
    assert chat("base").choices[0].token_ids == greedy(tiny_model) != greedy(ranked[0]["path"])
    text = chat().choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(stream=True)) == text
    assert (
        client.responses.create(
            model="trained", input=QUESTION, temperature=0, max_output_tokens=6
        ).output_text
        == text
    )
    drawn = {"model": "base", "temperature": 1, "seed": 1, "max_tokens": 30}
    whole = chat(**drawn).choices[0].message.content
    letter = next(each for each in whole if each.isascii())
    assert chat(**drawn, stop=letter).choices[0].message.content == whole.partition(letter)[0]
    first, again, other = (chat("base", temperature=1, seed=seed).choices[0].token_ids for seed in (1, 1, 2))
    assert first == again != other
    for bad in ({"temperature": -1}, {"stop": [1]}, {"response_format": {"type": "grammar"}}):
        with pytest.raises(openai.BadRequestError, match=next(iter(bad))):
            chat(**bad)
    with pytest.raises(openai.AuthenticationError, match="unknown, revoked or expired"):
        client.with_options(api_key="wrong").models.list()

    instance.post(f"{path}stop/")
    wait_until(lambda: instance.get(path)["status"] == "stopped", 30, lambda: instance.get(path))
    with pytest.raises(openai.APIStatusError, match="has ended"):
        chat()
