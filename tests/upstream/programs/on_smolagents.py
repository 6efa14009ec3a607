"""An ordinary program on smolagents. It knows nothing of Coppice."""

from pathlib import Path

from smolagents import CodeAgent, OpenAIModel, tool


@tool
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


agent = CodeAgent(tools=[multiply], model=OpenAIModel(model_id="gpt-4o"))
Path("answer.txt").write_text(str(agent.run("What is 17 times 23?")))
