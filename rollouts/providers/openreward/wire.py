"""The parts of the standard's messages that we read. Other fields are ignored."""

from typing import Any

from pydantic import BaseModel, TypeAdapter

from rollouts.images.content import Content, Part, as_reference, joined
from rollouts.types import Row


class Block(BaseModel):
    type: str = "text"
    text: str = ""
    data: Any = None
    """An image's, in base64."""


class Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class TerminalTool(BaseModel):
    """Hidden from the model. It is called with the final answer, as its argument `arg` if it has one."""

    name: str
    arg: str | None = None


class ToolList(BaseModel):
    tools: list[Tool]
    terminal_tool: TerminalTool | None = None


class Output(BaseModel):
    blocks: list[Block]
    reward: float | None = None
    finished: bool = False
    metadata: dict[str, Any] | None = None


class Success(BaseModel):
    output: Output


class Rejection(BaseModel):
    """The tool was not run."""

    error: str
    reason: str | None = None

    @property
    def is_the_servers_fault(self) -> bool:
        return self.reason == "name_collision" or self.error.startswith("Tool name collision")


class Split(BaseModel):
    name: str
    type: str


class TaskList(BaseModel):
    tasks: list[Row]


class TaskCount(BaseModel):
    num_tasks: int


NAMES = TypeAdapter(list[str])
BLOCKS = TypeAdapter(list[Block])
TOOLS = TypeAdapter(ToolList)
RESULT: TypeAdapter[Success | Rejection] = TypeAdapter(Success | Rejection)
SPLITS = TypeAdapter(list[Split])
TASKS = TypeAdapter(TaskList)
TASK_COUNT = TypeAdapter(TaskCount)


def content_of(blocks: list[Block], with_images: bool) -> Content:
    return joined(_piece(block, with_images) for block in blocks)


def _piece(block: Block, with_images: bool) -> str | Part:
    if block.type == "image" and with_images:
        return as_reference({"data": block.data})
    return block.text if block.type == "text" else f"[{block.type} left out]"
