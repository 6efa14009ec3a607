"""Trains the agent in this process. It needs the Coppice client, openai-agents, and `coppice up` running."""

from pathlib import Path

from agent import answer
from openai import AsyncOpenAI

import coppice

DATA = Path(__file__).parents[1]
model = AsyncOpenAI(api_key="set for each episode")


async def play(episode: coppice.AsyncEpisode) -> float:
    client = model.with_options(base_url=episode.base_url, api_key=episode.api_key)
    return float(await answer(episode.task["question"], client) == episode.task["answer"])


run = coppice.Client().launch(
    name="Text to SQL",
    environment={
        "dataset": DATA / "questions.jsonl",
        "eval_dataset": DATA / "held_out.jsonl",
        "provider": "external",
    },
    config={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 30, "sampling": {"max_tokens": 24}},
)
print(run.url)
run.play(play, concurrency=64)
for evaluation in run.evals():
    print(f"Held-out reward at step {evaluation['step']}: {evaluation['reward_mean']:.2f}")
