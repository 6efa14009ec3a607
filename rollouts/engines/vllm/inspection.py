"""Finds out how a server was started, and refuses one that would sample wrongly or fail later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollouts.engines.vllm.client import ANSWER_SECONDS, Client, Refused
from rollouts.engines.vllm.command import EXTENSION
from rollouts.engines.vllm.images import PATH
from rollouts.engines.vllm.serving import Serving, adapter_room, dtype_of
from rollouts.errors import CoppiceError


@dataclass(frozen=True)
class Traits:
    model: str
    """Its name for the base model."""
    source: str
    """Where it loaded the base model from."""
    adapters: list[str]
    dtype: str
    has_rounded_cache: bool
    has_extension: bool
    has_priorities: bool
    is_on_gpu: bool
    workers: int


def own_traits(serving: Serving) -> Traits:
    """Those of a server that the worker starts. Asking it would take seconds, and pip in its environment."""
    return Traits(
        model=serving.name,
        source=str(serving.folder),
        adapters=[],
        dtype=dtype_of(serving.config, on_gpu=bool(serving.gpus)),
        has_rounded_cache=serving.config.vllm.kv_cache_dtype != "auto",
        has_extension=True,
        has_priorities=True,
        is_on_gpu=bool(serving.gpus),
        workers=serving.config.vllm.tensor_parallel,
    )


async def inspect_server(client: Client, serving: Serving) -> Traits:
    try:
        cards = (await client.get_json("/v1/models"))["data"]
        info = await _server_info(client)
        config, base = info["vllm_config"], _base_card(cards, client, serving)
        missing = [flag for is_missing, flag in _needs(config, info["vllm_env"], serving) if is_missing]
        if serving.takes_images and not await _takes_processed_prompts(client):
            missing.append("--enable-scale-out (for images)")
        if missing:
            raise CoppiceError(f"{client.title} must be started with {', '.join(missing)}.")
        parallel = config["parallel_config"]
        return Traits(
            model=base["id"],
            source=base["root"],
            adapters=[card["id"] for card in cards if card.get("parent")],
            dtype=_dtype(config),
            has_rounded_cache=config["cache_config"]["cache_dtype"].startswith("fp8"),
            has_extension=parallel["worker_extension_cls"] == EXTENSION,
            has_priorities=config["scheduler_config"]["policy"] == "priority",
            is_on_gpu=_is_on_gpu(config),
            workers=math.prod(parallel[f"{way}_parallel_size"] for way in ("tensor", "pipeline")),
        )
    except (KeyError, TypeError) as error:
        raise CoppiceError(
            f"{client.title} does not describe itself as vLLM 0.32 and later do ({error!r})."
        ) from None
    except Refused as error:
        if error.status == 401:
            raise CoppiceError(f"{client.title} must be started without --api-key.") from None
        raise


async def _takes_processed_prompts(client: Client) -> bool:
    """A server that has the route finds fault with an empty body, and any other with the route."""
    try:
        await client.post(PATH, {}, ANSWER_SECONDS)
    except Refused as error:
        return error.status not in (403, 404)
    return True


async def _server_info(client: Client) -> Any:
    try:
        return await client.get_json("/server_info?config_format=json")
    except Refused as error:
        if error.status == 404:
            raise CoppiceError(f"{client.title} must be started with VLLM_SERVER_DEV_MODE=1.") from None
        if error.status == 500:
            raise CoppiceError(
                f"{error}\nvLLM does so where its environment has no pip. Install it there."
            ) from None
        raise


def _base_card(cards: list[dict[str, Any]], client: Client, serving: Serving) -> dict[str, Any]:
    names, served = {serving.name, str(serving.folder)}, [card for card in cards if not card.get("parent")]
    for card in served:
        if {name.rstrip("/") for name in names} & {card["id"].rstrip("/"), card["root"].rstrip("/")}:
            return card
    raise CoppiceError(
        f"{client.title} serves {', '.join(repr(card['id']) for card in served)}, not '{serving.name}'. "
        f"If that is the same model, start it with --served-model-name {serving.name}."
    )


def _dtype(config: dict[str, Any]) -> str:
    return str(config["model_config"]["dtype"]).removeprefix("torch.")


def _is_on_gpu(config: dict[str, Any]) -> bool:
    return str(config["device_config"]["device"]).startswith("cuda")


def _adapts_head(lora: dict[str, Any] | None) -> bool:
    """A probe then needs `coppice_allow_probes`. Releases that lack the last setting always adapt it."""
    if lora and lora.get("target_modules"):
        return "lm_head" in lora["target_modules"]
    return bool(lora and lora.get("enable_embedding_modules", True))


def _needs(config: dict[str, Any], variables: dict[str, Any], serving: Serving) -> Iterator[tuple[bool, str]]:
    model, parallel, settings = config["model_config"], config["parallel_config"], serving.config.vllm
    yield model["logprobs_mode"] != "processed_logprobs", "--logprobs-mode processed_logprobs"
    yield model["generation_config"] != "vllm", "--generation-config vllm"
    yield bool(model["override_generation_config"]), "no --override-generation-config"
    yield settings.dtype not in ("auto", _dtype(config)), f"--dtype {settings.dtype}"
    yield 0 <= model["max_logprobs"] < serving.top_logprobs, f"--max-logprobs {serving.top_logprobs}"
    yield (
        model["max_model_len"] < serving.server_context,
        f"--max-model-len {serving.server_context} (or set engine.context_length to {model['max_model_len']})",
    )
    yield (
        bool(serving.long_rope_from and model["max_model_len"] > serving.long_rope_from),
        f"--max-model-len {serving.long_rope_from} (above that, it gives short rows LongRoPE's long frequencies)",
    )
    yield parallel["data_parallel_size"] > 1, "--data-parallel-size 1 (give each replica its own URL)"
    yield (
        (settings.weight_transfer == "nccl" or _adapts_head(config["lora_config"]))
        and parallel["worker_extension_cls"] != EXTENSION,
        f"--worker-extension-cls {EXTENSION}",
    )
    if serving.takes_images:
        images = model["multimodal_config"] or {}
        yield bool(images.get("language_model_only")), "no --language-model-only"
        yield images.get("mm_processor_cache_gb") == 0, "an --mm-processor-cache-gb above 0"
        yield images.get("mm_processor_cache_type", "lru") != "lru", "--mm-processor-cache-type lru"
        yield 0 <= model["max_logprobs"] <= serving.top_logprobs, f"--max-logprobs {serving.top_logprobs + 1}"
    if serving.lora_rank:
        lora, rank = config["lora_config"] or {}, adapter_room(serving.lora_rank) or serving.lora_rank
        yield not lora, "--enable-lora"
        yield lora.get("max_lora_rank", 0) < serving.lora_rank, f"--max-lora-rank {rank}"
        yield lora.get("max_cpu_loras", 0) < serving.live_versions, f"--max-loras {serving.live_versions}"
        yield not variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
