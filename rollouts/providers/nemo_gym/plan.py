"""What Gym's config files come to once merged: the servers to start, and the data files that they name."""

import asyncio
import json
from pathlib import Path

from pydantic import BaseModel

from rollouts.errors import CoppiceError
from rollouts.gateway.access import MODEL
from rollouts.providers.nemo_gym.config import NemoGymSettings
from rollouts.providers.nemo_gym.launcher import GymLauncher
from rollouts.providers.nemo_gym.rows import agent_name
from rollouts.types import Row


class GymServer(BaseModel):
    name: str
    is_agent: bool
    file: Path
    port: int
    resources: str | None
    """The resources server that it uses."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


class Dataset(BaseModel):
    owner: str
    type: str
    declared: str
    file: Path | None
    """None until it has been downloaded."""


class Plan(BaseModel):
    config: str
    """All of it as YAML, which is how each server is given it."""
    servers: list[GymServer]
    datasets: list[Dataset]

    def agent_urls(self) -> dict[str, str]:
        """By an agent's name, and by the name of a resources server that only one agent uses."""
        agents = [server for server in self.servers if server.is_agent]
        used = [agent.resources for agent in agents]
        by_resources = {a.resources: a.url for a in agents if a.resources and used.count(a.resources) == 1}
        return by_resources | {agent.name: agent.url for agent in agents}

    def rows(self, type_: str) -> list[Row]:
        """The rows of the data files that are present, each with the `agent_ref` that is to play it."""
        known, rows = self.agent_urls(), []
        for dataset in self.datasets:
            if dataset.type == type_ and dataset.file:
                owner = {"agent_ref": {"name": dataset.owner}}
                rows += [row if agent_name(row) in known else row | owner for row in _read(dataset.file)]
        return rows


def _read(file: Path) -> list[Row]:
    rows = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                rows += [{**json.loads(line)}] if line.strip() else []
            except (ValueError, TypeError):
                raise CoppiceError(f"Line {number} of {file} is not a JSON object.") from None
    return rows


async def make_plan(config: NemoGymSettings, launcher: GymLauncher, model_port: int) -> Plan:
    scratch = launcher.scratch
    defaults = {f"{name}_dir": str(scratch / name) for name in ("results", "cache", "model_call_capture")}
    required = {
        "config_paths": config.configs,
        "policy_base_url": f"http://127.0.0.1:{model_port}/v1",
        "policy_api_key": "unused",
        "policy_model_name": MODEL,
        "observability_enabled": True,  # Makes agents put the rollout's id in the path of each model call.
        "dry_run": False,
    }
    request, answer = scratch / "request.json", scratch / "plan.json"
    request.write_text(
        json.dumps({"layers": [defaults, config.overrides, required], "model_port": model_port})
    )
    async with launcher.run("plan", request, answer, cwd=scratch) as process:
        try:
            status = await asyncio.wait_for(process.ended(), config.start_timeout)
        except TimeoutError:
            late = f"NeMo Gym did not read its configs within {config.start_timeout:g} s."
            raise CoppiceError(f"{late}\n{process.tail()}") from None
        if status != 0 or not answer.exists():
            raise CoppiceError(f"NeMo Gym could not read its configs.\n{process.tail()}")
    plan = Plan.model_validate_json(answer.read_text())
    if not plan.agent_urls():
        raise CoppiceError(f"NeMo Gym's configs define no agent server: {', '.join(config.configs)}.")
    return plan
