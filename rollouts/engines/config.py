"""The settings of what samples."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollouts.errors import InvalidInput
from rollouts.schema import Settings

ServerUrl = Annotated[str, Field(max_length=2000, pattern=r"^https?://[^\s/?#@]+(/[^\s?#]*)?$")]


class VllmConfig(Settings):
    """How vLLM is run. The torch engine ignores these."""

    urls: list[ServerUrl] | None = Field(None, min_length=1, max_length=256)
    """Attach to these running servers, which nothing else may use. The worker starts its own, unless set."""
    tensor_parallel: int = Field(1, ge=1, le=64)
    """Tensor parallelism: the number of GPUs over which one server splits the model."""
    own_devices: bool = False
    """In a colocated run, give the server GPUs of its own. With `tensor_parallel` above 1 it always has them."""
    memory_share: float | None = Field(None, gt=0, lt=1)
    """The share of a GPU's VRAM that the server takes (`gpu_memory_utilization`). What training leaves, unless set."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of inference. `auto` is bfloat16 on a GPU and float32 on a CPU. LoRA on a GPU needs 16 bits."""
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = "auto"
    """The KV cache's precision. `auto` is `dtype`; the others save VRAM and widen the logprob gap."""
    weight_transfer: Literal["folder", "nccl"] = "folder"
    """How weight sync sends full weights. `nccl` needs a colocated run whose server has its own GPUs."""


class EngineConfig(Settings):
    """The inference engine, which generates the rollouts."""

    kind: Literal["auto", "torch", "vllm"] = "auto"
    """`auto` uses vLLM if it is installed, fits on the GPU and starts, or if `vllm.urls` is set. Otherwise, `torch`."""
    max_batch: int = Field(256, ge=1, le=10_000)
    """The inference batch size: the most sequences that are decoded together."""
    cache_tokens: int = Field(65_536, ge=16, le=100_000_000)
    """The most tokens in the torch engine's KV cache, which grows as needed. Further requests wait for room."""
    context_length: int | None = Field(None, ge=2, le=100_000_000)
    """The context window: the most tokens in a prompt and its completion. The model's own limit, unless set."""
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        changed = [name for name, value in self.vllm if value != getattr(VllmConfig(), name)]
        if self.kind == "torch" and changed:
            raise InvalidInput({f"engine.vllm.{changed[0]}": "It needs an engine.kind other than torch."})
        launching = ("tensor_parallel", "own_devices", "memory_share", "kv_cache_dtype")
        if self.vllm.urls and (ignored := [name for name in changed if name in launching]):
            problem = "A server that is attached by engine.vllm.urls keeps the settings it was started with."
            raise InvalidInput({f"engine.vllm.{ignored[0]}": problem})
        return self

    @property
    def server_has_own_devices(self) -> bool:
        return self.vllm.own_devices or self.vllm.tensor_parallel > 1

    @property
    def needs_vllm(self) -> bool:
        """Whether the torch engine may not stand in. A colocated FSDP learner always has such settings."""
        return self.needs_vllm_installed or bool(self.vllm.urls)

    @property
    def needs_vllm_installed(self) -> bool:
        """Whether only a server that the worker starts will do."""
        insists = self.kind == "vllm" or self.server_has_own_devices or self.vllm.weight_transfer == "nccl"
        return insists and not self.vllm.urls
