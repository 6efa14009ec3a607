"""Turns a row into the opening messages of a conversation."""

import atexit
import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import jinja2
from jinja2 import nodes
from pydantic import AfterValidator, Field

from rollouts.chat.json_values import read_json
from rollouts.errors import CoppiceError
from rollouts.images.content import Content, is_image_part
from rollouts.images.image import BadImage
from rollouts.images.marks import Marks
from rollouts.prompts.columns import column_of
from rollouts.prompts.images import with_images
from rollouts.prompts.template_host import jinja, rendered
from rollouts.prompts.template_process import TemplateProcess
from rollouts.schema import Settings
from rollouts.types import Message, Row, Task

PROMPT_COLUMNS = ("messages", "prompt", "conversations")
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
TOOLS_COLUMN = "tools"
OPTIONAL = ("default", "d", "defined", "undefined")
# A template of only these does no more work than its length and its output show.
_PLAIN = (nodes.Output, nodes.TemplateData, nodes.Name, nodes.Const, nodes.Getattr, nodes.Getitem, nodes.If)
MAX_TEMPLATE_CHARACTERS = 200_000
_process = TemplateProcess()
atexit.register(_process.close)


def template_columns(template: str) -> set[str]:
    """The columns that a template names. Raises ValueError if it is no valid template. Evaluates nothing."""
    try:
        return _columns(jinja.parse(template))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"The template is not valid: line {error.lineno}: {error.message}") from None
    except RecursionError:
        raise ValueError("The template is nested too deeply.") from None


def _columns(tree: nodes.Template) -> set[str]:
    for applied in tree.find_all(nodes.Filter):
        if applied.name not in jinja.filters:
            raise ValueError(
                f"The template is not valid: line {applied.lineno}: no filter named '{applied.name}'."
            )
    names = list(tree.find_all(nodes.Name))
    bound = {name.name for name in names if name.ctx != "load"}
    bound |= {macro.name for macro in tree.find_all(nodes.Macro)}
    uses = (*tree.find_all(nodes.Filter), *tree.find_all(nodes.Test))
    optional = {use.node.name for use in uses if use.name in OPTIONAL and isinstance(use.node, nodes.Name)}
    columns = {name.name for name in names} - optional - bound - {"row", "loop", *jinja.globals}
    guarded = {_row_key(use.node) for use in uses if use.name in OPTIONAL}
    guarded |= {
        each.expr.value for each in tree.find_all(nodes.Compare) if isinstance(each.expr, nodes.Const)
    }
    for call in tree.find_all(nodes.Call):
        match call:
            case nodes.Call(node=nodes.Getattr(attr="get"), args=[nodes.Const(value=str(key)), *_]):
                guarded.add(key)
    keys = {_row_key(each) for each in tree.find_all((nodes.Getitem, nodes.Getattr))} - guarded
    return columns if "row" in bound else columns | {key for key in keys if key}


def _row_key(node: nodes.Node | None) -> str | None:
    """Of `row["a name"]` or `row.name`."""
    match node:
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(key))):
            return key
        case nodes.Getattr(node=nodes.Name(name="row"), attr=str(key)) if not hasattr(dict, key):
            return key
    return None


def _is_template(template: str) -> str:
    template_columns(template)
    return template


Template = Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS), AfterValidator(_is_template)]


class Prompt(Settings):
    """Prompt templates, in sandboxed Jinja. Columns are variables; for other names, write `row["a name"]`."""

    system: Template | None = None
    """The system message."""
    user: Template | None = None
    """The user's message. Without it, the row's `messages` or `prompt` column is used."""
    assistant: Template | None = Field(None, exclude_if=lambda text: text is None)
    """The reply that `loss: sft` trains on. Without it, the assistant's turns in a `messages` column are."""
    images: list[Annotated[str, Field(min_length=1)]] = Field(
        [], max_length=64, exclude_if=lambda names: not names
    )
    """Columns whose images come before the user's text, for a vision-language model. A cell may hold a list."""

    def templates(self) -> dict[str, str]:
        return {role: text for role in ("system", "user", "assistant") if (text := getattr(self, role))}


_NO_PROMPT = Prompt()


@functools.lru_cache(maxsize=64)
def _is_plain(template: str) -> bool:
    return all(isinstance(node, _PLAIN) for node in jinja.parse(template).find_all(nodes.Node))


def render(template: str, row: Row) -> str:
    try:
        return rendered(template, row) if _is_plain(template) else _process.render(template, row)
    except Exception as error:
        raise CoppiceError(f"the template failed: {error}") from None


def render_content(template: str, row: Row, image_columns: Iterable[str] = ()) -> Content:
    """An image that the template writes stands there as an image. A `data:` URL is one only in `image_columns`."""
    marks, named = Marks(), _names_in(template)
    with_urls = {column_of(name, row) for name in image_columns}
    try:
        marked = {
            name: marks.put_in(row[name], urls=name in with_urls)
            for name in (row if "row" in named else named & row.keys())
        }
    except BadImage as error:
        raise CoppiceError(f"the template was given no usable image. {str(error).rstrip('.')}") from None
    return marks.content(render(template, marked))


@functools.lru_cache(maxsize=64)
def _names_in(template: str) -> frozenset[str]:
    return frozenset(name.name for name in jinja.parse(template).find_all(nodes.Name))


def opening_messages(prompt: Prompt | None, row: Row, *, from_columns: bool = True) -> list[Message]:
    """Without `from_columns`, only what the templates say, which may be nothing."""
    prompt = prompt or _NO_PROMPT
    system = (
        [{"role": "system", "content": render_content(prompt.system, row, prompt.images)}]
        if prompt.system
        else []
    )
    if prompt.user:
        user = {"role": "user", "content": render_content(prompt.user, row, prompt.images)}
        return with_images([*system, user], row, prompt.images)
    if not from_columns and not prompt.images:
        return system
    column = next((name for name in PROMPT_COLUMNS if row.get(name) is not None), None)
    if column is None:
        if from_columns and len(messages := with_images(system, row, prompt.images)) > len(system):
            return messages
        raise CoppiceError("it has no value in a 'messages' or 'prompt' column")
    messages = with_images(as_messages(row[column], column), row, prompt.images)
    if (
        column == "conversations"
        and messages[0]["role"] != "system"
        and isinstance(own := row.get("system"), str)
        and own
    ):
        messages.insert(0, {"role": "system", "content": own})  # ShareGPT keeps it in a column of its own.
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()  # The answer, in data made for supervised training.
    return [*system, *messages[1:]] if system and messages[0]["role"] == "system" else [*system, *messages]


def messages_for_agent(task: Task) -> list[Message]:
    """The task's prompt or, where the environment has none, the row's own. An agent may need neither."""
    messages = task.messages
    if not any(message["role"] == "user" for message in messages):
        with suppress(CoppiceError):
            from_row = opening_messages(None, task.row)
            is_repeated = messages and from_row[0]["role"] == "system"
            return messages + (from_row[1:] if is_repeated else from_row)
    return messages


def offered_tools(row: Row) -> list[dict[str, Any]]:
    """The schemas in the row's `tools` column, as they were written. Anything else there is only data."""
    tools = row.get(TOOLS_COLUMN)
    with suppress(ValueError):  # The list, or each tool in it, may be JSON text.
        tools = read_json(tools) if isinstance(tools, str) else tools
        if isinstance(tools, list):
            tools = [read_json(each) if isinstance(each, str) else each for each in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return []
    wrapped = [{"type": "function", "function": tool} if "parameters" in tool else tool for tool in tools]
    functions = [tool.get("function") for tool in wrapped]
    return wrapped if all(isinstance(each, dict) and "name" in each for each in functions) else []


def is_plain_text(prompt: Prompt | None, row: Row) -> bool:
    """Whether the opening is just a string in the `prompt` column, for which TRL passes strings to rewards."""
    text = row.get("prompt")
    if (
        (prompt and (prompt.user or prompt.images))
        or row.get("messages") is not None
        or not isinstance(text, str)
    ):
        return False
    return as_messages(text, "prompt") == [{"role": "user", "content": text}]


def as_messages(value: Any, column: str) -> list[Message]:
    """Image parts are left as they were written, for `with_images`."""
    if isinstance(value, str):
        try:  # A spreadsheet's cell can hold a conversation only as JSON text.
            return as_messages(read_json(value) if value.lstrip().startswith("[") else None, column)
        except (ValueError, CoppiceError):
            if column == "prompt":
                return [{"role": "user", "content": value}]
    elif isinstance(value, list) and value and all(map(_is_message, value)):
        return [_plain(message) for message in value]
    raise CoppiceError(
        f"column '{column}' is not a list of messages, each with a role and text or images as content"
    )


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(_plain(value).get("role"), str):
        return False
    content = _plain(value).get("content")
    has_images = isinstance(content, list) and any(map(is_image_part, content))
    return isinstance(content, str) or has_images or bool(value.get("tool_calls"))


def _plain(message: Message) -> Message:
    """In the usual keys and roles, without the nulls that Parquet adds, and with content in text parts joined."""
    plain = {key: value for key, value in message.items() if value is not None}
    if "role" not in plain and plain.keys() >= {"from", "value"}:
        plain["role"], plain["content"] = plain.pop("from"), plain.pop("value")
        if plain["role"] == "function_call" and (calls := _calls_in(plain["content"])):
            plain |= {"role": "assistant", "content": "", "tool_calls": calls}
    if isinstance(role := plain.get("role"), str):  # Templates drop in silence a role that they do not know.
        plain["role"] = (
            usual if (usual := role.strip().lower()) in USUAL_ROLES else SHAREGPT_ROLES.get(usual, role)
        )
    parts = plain.get("content")
    if isinstance(parts, list) and all(
        isinstance(each, dict) and isinstance(each.get("text"), str) and not is_image_part(each)
        for each in parts
    ):
        plain["content"] = "\n".join(part["text"] for part in parts)
    return plain


def _calls_in(value: Any) -> list[Message]:
    """Of ShareGPT's `function_call` turn, whose value is one call or a list of them, as JSON."""
    with suppress(ValueError, TypeError, KeyError):
        found = read_json(value) if isinstance(value, str) else value
        return [
            {"type": "function", "function": {"name": each["name"], "arguments": each["arguments"]}}
            for each in (found if isinstance(found, list) else [found])
        ]
    return []
