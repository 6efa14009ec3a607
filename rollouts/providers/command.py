"""Any agent program: it runs in a sandbox, owns its loop, and calls the model through the gateway."""

import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from string import Template
from typing import Any, ClassVar, Literal

from pydantic import Field

from rollouts.crashes import note_agents_end, note_verifiers_end
from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.gateway.access import Access
from rollouts.images.content import openai_messages, text_of
from rollouts.policy import Policy, answering_exchange, exchanges_of
from rollouts.prompts.templates import messages_for_agent
from rollouts.providers.agent_ending import stop_reason_of
from rollouts.providers.base import Provider, ProviderSettings, Resources
from rollouts.providers.command_settings import CommandLine, Variables, Verify
from rollouts.providers.command_verifier import could_not_run
from rollouts.redaction import Redactor
from rollouts.sandbox.archives import Contents
from rollouts.sandbox.codebase import TASK_FILE, ArchiveDigest, Codebase, Files, UsesCodebase, is_unset
from rollouts.sandbox.config import SandboxSettings
from rollouts.sandbox.isolation import open_sandbox
from rollouts.sandbox.running import Result
from rollouts.sandbox.workspace import GATEWAY_ORIGIN, Sandbox, Workspace
from rollouts.types import Outcome, Task

KEPT_OUTPUT_CHARS = 4000
TRIAL_SECONDS = 10
WHICH = "import shutil, sys; print(shutil.which(sys.argv[1]) or '')"


class CommandConfig(UsesCodebase, ProviderSettings):
    """Your agent program runs its own loop, and calls the model at `OPENAI_BASE_URL`."""

    kind: Literal["command"] = "command"
    needs_prompt: ClassVar[bool] = False
    command: CommandLine
    """The program and its arguments, with no shell. It starts in a folder with `files` and `task.json`."""
    files: Files = {}
    """The agent's files: their text, by relative path. A file that begins with `#!` is executable."""
    files_archive: ArchiveDigest | None = Field(None, exclude_if=is_unset)
    """The hash of the agent's uploaded folders and binary files. A run file's `files` sets it."""
    env: Variables = {}
    """Extra environment variables. `${NAME}` stands for a secret, or for a variable such as `OPENAI_BASE_URL`."""
    timeout: float = Field(900, gt=0, le=86_400)
    """Seconds after which the agent is stopped. It is still verified."""
    verify: Verify | None = None
    descriptors_per_rollout: ClassVar[int] = 8
    sandbox: SandboxSettings = SandboxSettings()

    @property
    def has_reward(self) -> bool:
        return self.verify is not None

    @property
    def longest_seconds(self) -> float:
        return self.timeout + (self.verify.timeout if self.verify else 0)

    @asynccontextmanager
    async def open(self, resources: Resources) -> AsyncIterator[Provider]:
        codebase = self._codebase or Codebase(self.files, self.verify.files if self.verify else {})
        settings = self.sandbox
        if codebase.python and not settings.python:
            settings = settings.model_copy(update={"python": str(codebase.python)})
        sandbox = await open_sandbox(settings, resources.notify)
        if codebase.is_project:
            sandbox = replace(sandbox, import_paths=codebase.import_paths())
        yield Command(self, codebase, sandbox, resources)


class Command(Provider):
    def __init__(
        self, config: CommandConfig, codebase: Codebase, sandbox: Sandbox, resources: Resources
    ) -> None:
        self._config, self._codebase, self._sandbox = config, codebase, sandbox
        self._gateway, self._secrets = resources.gateway, resources.secrets
        self._redact = Redactor(resources.secrets)

    async def play(self, task: Task, policy: Policy) -> Outcome:
        config, files = self._config, {**self._codebase.public, TASK_FILE: json.dumps(task.row)}
        async with self._sandbox.workspace(files) as workspace:
            async with self._gateway.access(policy) as access:
                agent = await workspace.run(
                    config.command,
                    timeout=config.timeout,
                    variables=self._variables(_gateway_variables(access) | {"COPPICE_SEED": str(task.seed)}),
                    attachments=_prompt_files(task),
                    gateway=self._gateway.socket_path,
                )
            answer, info = answering_exchange(exchanges_of(policy)), self._summary(agent)
            stop_reason = stop_reason_of(
                access, answer, timed_out=agent.timed_out, ending=agent.ending, log=self._log(agent)
            )
            if stop_reason != "context_full":  # Then it was our refusal that ended the agent.
                note_agents_end(agent)
            if config.verify is None:
                return Outcome([], stop_reason, info)
            verdict = await self._verify(config.verify, workspace, task, config.verify.timeout)
        note_verifiers_end(verdict)
        return Outcome([], stop_reason, {**info, "verify": self._summary(verdict)}, self._score(verdict))

    async def check(self) -> str:
        config, verify = self._config, self._config.verify
        found = [f"The agent is {await self._locate(config.command[0], self._codebase.public)}."]
        if verify:
            found.append(
                f"The verifier is {await self._locate(verify.command[0], self._codebase.everything)}."
            )
            async with self._sandbox.workspace(self._codebase.public) as workspace:
                # With no task and no work it may well fail, but it must be able to run.
                await self._verify(verify, workspace, Task(0, {}, []), min(verify.timeout, TRIAL_SECONDS))
        return " ".join([f"The sandbox starts, {self._sandbox.describe()}.", *found])

    async def _verify(self, verify: Verify, workspace: Workspace, task: Task, timeout: float) -> Result:
        await workspace.write({**self._codebase.private, TASK_FILE: json.dumps(task.row | task.hidden)})
        variables = self._variables({"COPPICE_SEED": str(task.seed)})
        verdict = await workspace.run(verify.command, timeout=timeout, variables=variables)
        if could_not_run(verify.command, verdict):
            raise InfrastructureError(
                f"The verifier could not run: it {verdict.ending}. Check verify.command. If what is missing is "
                f"the agent's to make, have the verifier exit with 1.\n{self._log(verdict)}"
            )
        return verdict

    def _score(self, verdict: Result) -> float:
        if verdict.exit_code != 0:
            return 0.0
        if self._config.verify and self._config.verify.score == "exit_status":
            return 1.0
        with suppress(ValueError):
            if math.isfinite(score := float(verdict.stdout.strip().rpartition("\n")[2])):
                return score
        raise InfrastructureError(
            f"The verifier's last line of output is not a number.\n{self._log(verdict)}"
        )

    async def _locate(self, program: str, files: Contents) -> str:
        async with self._sandbox.workspace(files) as workspace:
            lookup = [str(self._sandbox.interpreter.executable), "-I", "-c", WHICH, program]
            result = await workspace.run(lookup, timeout=60, variables=self._variables({}))
        if not result.stdout.strip():
            raise CoppiceError(
                f"The sandbox has no program '{program}'. Give each argument as an item of its own, and add "
                f"a program from outside the system's folders to sandbox.mounts. {self._log(result)}".strip()
            )
        return result.stdout.strip()

    def _variables(self, provided: dict[str, str]) -> dict[str, str]:
        known = {"PATH": self._sandbox.search_path, **self._secrets, **provided}
        return known | {
            name: Template(text).safe_substitute(known) for name, text in self._config.env.items()
        }

    def _summary(self, result: Result) -> dict[str, Any]:
        tails = {"stdout": self._tail(result.stdout), "stderr": self._tail(result.stderr)}
        return {"exit_code": result.exit_code, "limit": result.limit, **tails}

    def _log(self, result: Result) -> str:
        return f"{self._tail(result.stdout)}\n{self._tail(result.stderr)}".strip()

    def _tail(self, output: str) -> str:
        # Redacted first: half of a secret would no longer be recognised.
        return self._redact(output)[-KEPT_OUTPUT_CHARS:].replace("\0", "\ufffd")


def _gateway_variables(access: Access) -> dict[str, str]:
    base = GATEWAY_ORIGIN + access.path
    return {
        "OPENAI_BASE_URL": f"{base}/v1",
        "OPENAI_API_KEY": access.key,
        "OPENAI_MODEL": access.model,
        "ANTHROPIC_BASE_URL": base,
        "ANTHROPIC_API_KEY": access.key,
        "ANTHROPIC_MODEL": access.model,
        **access.limit_variables,
    }


def _prompt_files(task: Task) -> dict[str, str]:
    messages = messages_for_agent(task)
    request = next((each.get("content", "") for each in reversed(messages) if each["role"] == "user"), "")
    return {
        "COPPICE_PROMPT_FILE": text_of(request),
        "COPPICE_MESSAGES_FILE": json.dumps(openai_messages(messages)),
    }
