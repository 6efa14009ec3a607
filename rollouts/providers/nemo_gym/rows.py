"""A task as the body of an agent's `POST /run`."""

import json
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.images.references import image_of
from rollouts.types import Message, Row, Task

PARAMETERS = "responses_create_params"


def agent_name(row: Row) -> str | None:
    """Rows that Gym has collated name their config entry in `task_source`, in place of an `agent_ref`."""
    reference = _decoded(row.get("agent_ref"))
    name = (reference.get("name") if isinstance(reference, dict) else reference) or row.get("task_source")
    return str(name) if name else None


def run_request(task: Task, rollout_id: str) -> Row:
    row = {**task.row, **task.hidden}  # Gym is the verifier too.
    given = _decoded(row.get(PARAMETERS))
    parameters = dict(given) if isinstance(given, dict) else {}
    opening = parameters.get("input") or []
    if any(message["role"] == "user" for message in task.messages):
        opening = []
    elif not opening:
        raise CoppiceError(f"Task {task.index} has no {PARAMETERS}.input, and the environment has no prompt.")
    elif isinstance(opening, str):
        opening = [{"role": "user", "content": opening}]
    # The id travels two ways. Gym puts `_ng_rollout_id` in the path of calls to its model server; one of
    # its own model servers drops that path, but passes `metadata` and `user` on.
    parameters |= {
        "input": [*map(_as_item, task.messages), *opening],
        "metadata": {**(parameters.get("metadata") or {}), "rollout_id": rollout_id},
        "user": rollout_id,
    }
    return {**row, PARAMETERS: parameters, "_ng_rollout_id": rollout_id}


def _as_item(message: Message) -> Message:
    """Of the Responses API."""
    if not isinstance(parts := message.get("content"), list):
        return message
    content = [
        {"type": "input_text", "text": part["text"]}
        if part["type"] == "text"
        else {"type": "input_image", "image_url": image_of(part).url, "detail": "auto"}
        for part in parts
    ]
    return message | {"content": content}


def _decoded(value: Any) -> Any:
    """A spreadsheet's cell can hold an object only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
    except ValueError:
        return value
