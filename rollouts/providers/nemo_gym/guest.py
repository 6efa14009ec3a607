"""Runs as a script in Gym's interpreter, so it imports nothing of ours.

`guest.py plan REQUEST ANSWER` merges configs with Gym's own parser. `guest.py serve FILE` runs one server.
"""

import json
import random
import runpy
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# Gym's environment servers are left out: they only stand in front of agents, which are called directly.
SERVER_TYPES = ("responses_api_agents", "resources_servers", "responses_api_models")
STAND_IN = "dummy_model"
"""Gym's parser drops a model server of this name wherever a config supplies a real one."""


def plan(request_file: str, answer_file: str) -> None:
    from nemo_gym import component_search_roots
    from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
    from omegaconf import OmegaConf

    def found(path: str) -> str | None:
        return next((str(root / path) for root in component_search_roots() if (root / path).is_file()), None)

    request = json.loads(Path(request_file).read_text())
    stand_in = {"policy_model": {"responses_api_models": {STAND_IN: {"entrypoint": "app.py"}}}}
    options = GlobalConfigDictParserConfig(
        initial_global_config_dict=OmegaConf.merge(stand_in, *request["layers"]),
        skip_load_from_cli=True,
        offline=True,  # Or it would open the exporters of wandb and MLflow.
    )
    config = GlobalConfigDictParser().parse(options)
    servers, datasets, ports = [], [], _free_ports()
    for name, type_, implementation, settings in _servers(config):
        # One worker, since further ones would be started without the guard against Ray.
        settings.host, settings.num_workers = HOST, None
        settings.port = request["model_port"] if implementation == STAND_IN else next(ports)
        if implementation == STAND_IN:
            continue
        entrypoint = f"{type_}/{implementation}/{settings.entrypoint}"
        resources = settings.get("resources_server")
        servers.append(
            {
                "name": name,
                "is_agent": type_ == "responses_api_agents",
                "file": found(entrypoint) or sys.exit(f"Server '{name}' has no file {entrypoint}."),
                "port": settings.port,
                "resources": resources.get("name") if OmegaConf.is_dict(resources) else None,
            }
        )
        datasets += [
            {
                "owner": each.get("agent") or name,
                "type": each.type,
                "declared": each.jsonl_fpath,
                "file": found(each.jsonl_fpath),
            }
            for each in settings.get("datasets") or []
        ]
    answer = {"config": OmegaConf.to_yaml(config), "servers": servers, "datasets": datasets}
    Path(answer_file).write_text(json.dumps(answer))


def _servers(config: Any) -> Iterator[tuple[str, str, str, Any]]:
    from omegaconf import OmegaConf

    for name, entry in config.items_ex(resolve=False):
        for type_ in SERVER_TYPES if OmegaConf.is_dict(entry) else ():
            for implementation, settings in (entry.get(type_) or {}).items():
                if "entrypoint" in settings:
                    yield name, type_, implementation, settings


def _free_ports() -> Iterator[int]:
    """Below the ephemeral range, so that no outgoing connection takes one before its server does."""
    for port in random.sample(range(10_001, 20_000), 1000):
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            continue
        yield port


def serve(file: str) -> None:
    from nemo_gym.server_utils import SimpleServer

    SimpleServer.ray_enabled = False  # A server that declares nothing would start Ray just in case.
    sys.argv = [file]
    sys.path.insert(0, str(Path(file).parent))
    runpy.run_path(file, run_name="__main__")


def main(command: str, *arguments: str) -> None:
    # Ray listens on every interface and probes cloud metadata addresses, so importing it is made to fail.
    sys.modules["ray"] = None  # type: ignore[assignment]
    try:
        plan(*arguments) if command == "plan" else serve(*arguments)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "ray":
            sys.exit(
                "It needs Ray, which Coppice does not start. Start Gym yourself, and give its agent's url."
            )
        sys.exit(f"{error}. Install it, and the server's requirements.txt, for {sys.executable}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
