"""An ordinary program on the OpenAI Agents SDK. It knows nothing of Coppice."""

from pathlib import Path

from agents import Agent, Runner, function_tool
from pydantic import BaseModel


class Answer(BaseModel):
    """The product."""

    value: int


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


agent = Agent(name="Calculator", instructions="Use your tool.", tools=[multiply], output_type=Answer)
result = Runner.run_sync(agent, "What is 17 times 23?")
Path("answer.txt").write_text(str(result.final_output.value))
