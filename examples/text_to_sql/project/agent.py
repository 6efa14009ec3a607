"""An ordinary text-to-SQL agent on openai-agents. It knows nothing of Coppice."""

import asyncio
import json
import logging
from pathlib import Path

import shop
from agents import Agent, ModelBehaviorError, OpenAIResponsesModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

INSTRUCTIONS = f"You write SQLite queries on the table {shop.SCHEMA}. Reply with the query alone."
EXAMPLE = [
    {"role": "user", "content": "Which product has 12 in stock?"},
    {"role": "assistant", "content": "SELECT name FROM products WHERE stock = 12"},
]
set_tracing_disabled(True)
logging.getLogger("openai.agents").setLevel(logging.CRITICAL)  # It logs each reply that is cut off.


async def answer(question: str, client: AsyncOpenAI) -> str:
    """The rows that the model's query gives. It is shown an error once, and may try again."""
    agent = Agent("analyst", instructions=INSTRUCTIONS, model=OpenAIResponsesModel("policy", client))
    try:
        result = await Runner.run(agent, [*EXAMPLE, {"role": "user", "content": question}])
        if (rows := shop.query(result.final_output)).startswith("Error"):
            result = await Runner.run(agent, [*result.to_input_list(), {"role": "user", "content": rows}])
            rows = shop.query(result.final_output)
    except ModelBehaviorError as error:  # Such as a reply that was cut off.
        return f"Error: {error}"
    return rows


if __name__ == "__main__":
    task = json.loads(Path("task.json").read_text())
    Path("answer.txt").write_text(asyncio.run(answer(task["question"], AsyncOpenAI())))
