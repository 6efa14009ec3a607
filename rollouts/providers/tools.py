"""A conversation in which the model may call the user's Python tools."""

import ast
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rollouts.crashes import note_crash
from rollouts.images.content import joined
from rollouts.images.image import BadImage
from rollouts.policy import Policy
from rollouts.providers.base import Provider, ProviderSettings, Resources
from rollouts.providers.results import as_content, fitted
from rollouts.providers.tool_loop import ToolResult, converse
from rollouts.redaction import shortened
from rollouts.sandbox.codebase import UsesCodebase
from rollouts.sandbox.config import Exposure, Limits, PythonCode, SandboxSettings, public_definitions
from rollouts.sandbox.isolation import open_sandbox
from rollouts.sandbox.program import Program
from rollouts.types import Outcome, Task, ToolCall


class ToolsConfig(UsesCodebase, Limits, ProviderSettings):
    """Multi-turn tool use: the model calls Python tools until it replies without a tool call."""

    kind: Literal["tools"] = "tools"
    code: PythonCode
    """Python whose public functions are the tools. Or one class, made for each rollout, whose public methods are."""
    class_name: str | None = None
    """The class to use, where the code has several, or public functions too."""
    max_turns: int = Field(8, ge=1, le=1000)
    """The most turns (replies of the model) in one rollout."""
    max_result_chars: int = Field(20_000, ge=1)
    """A longer tool result is truncated, with a note that says so."""
    isolation: Exposure | None = None
    """Isolate the tools from the worker's files and network. Set it if they run what the model writes."""

    @model_validator(mode="after")
    def _has_tools(self) -> Self:
        self.tool_class()
        return self

    def tool_class(self) -> str | None:
        """The stateful class, or None where the tools are functions."""
        defined = public_definitions(self.code, ast.ClassDef)
        if self.class_name is not None:
            if self.class_name not in defined:
                raise ValueError(f"The code defines no class named '{self.class_name}'.")
            return self.class_name
        functions = list(public_definitions(self.code))
        classes = [name for name, definition in defined.items() if _has_methods(definition)]
        if not functions and not classes:
            raise ValueError("The code defines no tool: write a function, or a class with methods.")
        if len(classes) > 1 or (classes and functions):
            raise ValueError(
                f"It is unclear which of {', '.join(classes + functions)} are tools. "
                "Set class_name, or begin the names of helpers with an underscore."
            )
        return classes[0] if classes else None

    @asynccontextmanager
    async def open(self, resources: Resources) -> AsyncIterator[Provider]:
        options = {"class_name": self.tool_class(), "functions": list(public_definitions(self.code))}
        sandbox, codebase = None, self._codebase
        if self.isolation:
            mounts = [*self.isolation.mounts, str(Path(__file__).parents[1])]  # The host is in our package.
            python = str(codebase.python) if codebase and codebase.python else None
            settings = SandboxSettings(mounts=mounts, network=self.isolation.network, python=python)
            sandbox = await open_sandbox(settings, resources.notify)
        host, secrets = "rollouts.providers.tool_host", resources.secrets
        async with Program(
            "The tools", host, self.code, options, self, secrets, sandbox, codebase
        ) as program:
            yield Tools(self, program)


def _has_methods(definition: ast.stmt) -> bool:
    """A class without public methods, such as an enum, only describes a tool's arguments."""
    members, kinds = ast.iter_child_nodes(definition), (ast.FunctionDef, ast.AsyncFunctionDef)
    return any(isinstance(each, kinds) and not each.name.startswith("_") for each in members)


class Tools(Provider):
    def __init__(self, config: ToolsConfig, program: Program) -> None:
        self._config = config
        self._program = program
        self.schemas: list[dict[str, Any]] = program.description

    async def play(self, task: Task, policy: Policy) -> Outcome:
        limit = self._config.max_result_chars
        async with self._program.process() as process:

            async def run(call: ToolCall) -> ToolResult:
                result, raised = await process.ask(
                    "call", name=call.name, arguments=call.arguments, limit=limit
                )
                if raised:
                    note_crash(f"tool {call.name}", raised, shortened(result, limit).removeprefix("Error: "))
                try:
                    return ToolResult(as_content(result))
                except BadImage as error:  # The model's arguments may be the cause, as of an exception.
                    note_crash(f"tool {call.name}", "BadImage", str(error))
                    return ToolResult(f"Error: {error}")

            messages = list(task.messages)
            if opening := await process.ask("start", task=task.row):
                asked = messages.pop()["content"] if messages[-1]["role"] == "user" else ""
                content = joined([asked, fitted(as_content(opening), policy)], "\n\n")
                messages.append(
                    {"role": "user", "content": content.lstrip() if isinstance(content, str) else content}
                )
            outcome = await converse(policy, messages, self.schemas, run, self._config)
            return replace(outcome, info={"state": await process.ask("finish")})

    async def check(self) -> str:
        return (
            f"The code loads. Its tools are: {', '.join(each['function']['name'] for each in self.schemas)}."
        )
