"""One episode's steps: what they earned, and whose fault an error is."""

import re
from typing import Any

from rollouts.errors import InfrastructureError
from rollouts.policy import Policy
from rollouts.providers.exception_watch import ExceptionWatch
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.openenv.observations import tool_output
from rollouts.providers.openenv.session import Refusal, Session
from rollouts.providers.step_rewards import StepRewards
from rollouts.providers.tool_loop import ToolResult, in_openai_form
from rollouts.redaction import shortened
from rollouts.types import ToolCall

# OpenEnv 0.10 cannot serialise what an action's own validator raised, and ends the session saying so.
_VALIDATOR_RAISED = re.compile(r"Unable to serialize unknown type: <class '(Value|Assertion)Error'>")


class Rejected(Exception):
    """The action was not taken, which is the model's fault. The message is for the model."""


class Episode:
    def __init__(
        self,
        config: OpenEnvSettings,
        session: Session,
        first: dict[str, Any],
        exceptions: ExceptionWatch,
        policy: Policy | None = None,
    ) -> None:
        self._config, self._session, self._exceptions = config, session, exceptions
        self._policy, self.rewards = policy, StepRewards(policy)
        self._hung_up = False
        self.observation = _observation(first)
        self.done = bool(first.get("done"))

    async def step(self, action: dict[str, Any]) -> None:
        try:
            answer = await self._session.ask("step", action)
        except Refusal as refusal:
            if refusal.code == "VALIDATION_ERROR":
                raise Rejected(_problems(refusal)) from None
            if refusal.code == "EXECUTION_ERROR" and self._config.on_exception == "tell":
                await self._exceptions.step_raised(refusal.message)
                raise Rejected(refusal.message) from None
            if refusal.code == "SESSION_ERROR" and _VALIDATOR_RAISED.search(refusal.message):
                self.done = self._hung_up = True
                raise Rejected("the action is not valid.") from None
            raise
        self.observation, self.done = _observation(answer), bool(answer.get("done"))
        match self.observation.get("error"):  # A tool's exception arrives within the observation.
            case {"error_type": "execution_error", **error} if self._config.on_exception == "tell":
                await self._exceptions.step_raised(str(error.get("message")))
            case _:
                self._exceptions.step_worked()
        match answer.get("reward"):
            case int(reward) | float(reward):
                self.rewards.add(float(reward))
            case None:
                pass
            case other:
                raise InfrastructureError(
                    f"The OpenEnv server's reward is not a number.\n{shortened(repr(other), 200)}"
                )

    async def tools(self) -> list[dict[str, Any]]:
        """The server's MCP tools in OpenAI's form. They may differ from one task to the next."""
        listing = _observation(await self._session.ask("step", {"type": "list_tools"}))
        if not listing.get("tools"):
            reason = (listing.get("metadata") or {}).get("error", "")
            raise InfrastructureError(f"The OpenEnv server lists no tools.\n{reason}".strip())
        return [
            in_openai_form(tool["name"], tool.get("description"), tool.get("input_schema"))
            for tool in listing["tools"]
        ]

    async def call_tool(self, call: ToolCall) -> ToolResult:
        try:
            await self.step({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
        except Rejected as rejection:
            return ToolResult(f"Error: {rejection}", self.done)
        if not (error := self.observation.get("error")):
            return ToolResult(tool_output(self.observation, self._policy), self.done)
        details = error if isinstance(error, dict) else {"message": error}
        kind, message = details.get("error_type"), details.get("message")
        retried = kind == "execution_error" and self._config.on_exception == "retry"
        if retried or kind in ("timeout", "transport_error"):
            raise InfrastructureError(f"The OpenEnv server's tool '{call.name}' failed: {kind}.\n{message}")
        return ToolResult(f"Error: {message}", self.done)

    async def summary(self) -> dict[str, Any]:
        """What rewards may read of the episode."""
        try:
            state = {} if self._hung_up else await self._session.ask("state")
        except Refusal as refusal:
            if refusal.code != "EXECUTION_ERROR":
                raise
            state = {}  # Not every environment keeps one.
        return {
            "state": state,
            "observation": self.observation,
            "rewards": self.rewards.values,
            "done": self.done,
        }


def _observation(answer: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(observation := answer.get("observation"), dict):
        raise InfrastructureError("The OpenEnv server's answer holds no observation.")
    return observation


def _problems(refusal: Refusal) -> str:
    errors = refusal.details.get("errors") or []
    problems = (f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in errors)
    return "; ".join(problems) or refusal.message
