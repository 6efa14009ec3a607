"""Settings for an OpenEnv session factory."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollouts.providers.base import ProviderSettings
from rollouts.providers.openenv.seeds import MAX_TASKS
from rollouts.sandbox.config import Exposure, HostPath, PythonCode, top_level_names

NAME_OR_PATH = r"^([\w.]+:[\w.]+|\w+)$"


class HarnessSettings(Exposure, ProviderSettings):
    kind: Literal["openenv_harness"] = "openenv_harness"
    needs_prompt: ClassVar[bool] = False
    has_reward: ClassVar[bool] = True

    mode: Literal["white_box", "loop_owning"] = "white_box"
    """`white_box` offers the model a session's tools; `loop_owning` waits for the session's own agent."""
    code: PythonCode = ""
    """Defines the factory, and perhaps the hooks `reward(outcome)` and `train_call(call)`."""
    factory: str = Field("factory", pattern=NAME_OR_PATH)
    """A name in the code, or `package.module:name`: a factory, or a class or function that makes one."""
    factory_options: dict[str, Any] = {}
    """Arguments for that class or function, which also gets `base_url`, `api_key` and `model` if it names them."""
    adapter: str | None = Field(None, pattern=NAME_OR_PATH)
    """White-box: a `HarnessAdapter` to run the turns in place of the built-in loop, named as `factory` is."""
    python: HostPath | None = None
    """The worker's interpreter that has `openenv` and the factory's packages. By default, the service's own."""
    python_path: list[HostPath] = Field([], max_length=64)
    """Further folders of the worker to import from."""
    isolate: bool = False
    """White-box: run sessions in the sandbox, for tools that run the model's commands. Agents always do."""
    task_column: str | None = None
    """The column to give `create` as its task. By default it gets the whole row."""
    max_turns: int = Field(10, ge=1, le=1000)
    """White-box: the most turns (replies of the model) in one rollout."""
    max_result_chars: int = Field(20_000, ge=1)
    """White-box: a longer tool result is truncated, with a note that says so."""
    agent_timeout: float = Field(600, gt=0, le=604_800)
    """Loop-owning: seconds that the agent may work. What it has done by then is verified."""
    timeout: float = Field(300, gt=0, le=86_400)
    """Seconds that any other call may take, such as `create`, a tool or `verify`."""
    memory_mb: int = Field(4096, ge=64)
    """Memory that one process may allocate, in MiB."""
    tasks: int = Field(10_000, ge=1, le=MAX_TASKS)
    """Without a dataset: how many seeds to train on."""
    held_out_tasks: int = Field(64, ge=0, le=MAX_TASKS)
    """Without a dataset: how many other seeds to evaluate on."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        defined = top_level_names(self.code)
        for setting, name in (("factory", self.factory), ("adapter", self.adapter)):
            if name and ":" not in name and name not in defined:
                raise ValueError(
                    f"The code defines no '{name}'. Set {setting} to a name in it, or to package.module:name."
                )
        if self.adapter and self.mode != "white_box":
            raise ValueError("Only a white-box session takes an adapter.")
        return self

    @property
    def longest_seconds(self) -> float:
        return self.agent_timeout + self.timeout if self.mode == "loop_owning" else 0

    @property
    def has_tasks(self) -> bool:
        return self.task_column is None
