"""An ordinary program on LangGraph. It knows nothing of Coppice."""

from pathlib import Path

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel


class Answer(BaseModel):
    """The product."""

    value: int


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


model = ChatOpenAI(model="gpt-4o")
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.bind_tools([multiply]).invoke(state["messages"])]})
graph.add_node("tools", ToolNode([multiply]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
state = graph.compile().invoke({"messages": [("user", "What is 17 times 23?")]})
answer = model.with_structured_output(Answer).invoke(state["messages"][-1].content)
Path("answer.txt").write_text(str(answer.value))
