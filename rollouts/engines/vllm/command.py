"""The arguments and the environment of a server that the worker starts."""

import json
import os
from pathlib import Path

from rollouts.engines.vllm.install import server_path
from rollouts.engines.vllm.serving import LORA_RANKS, Serving, adapter_room, adapter_slots, dtype_of
from rollouts.errors import CoppiceError
from rollouts.modeling.trust import is_trusted

GUEST = Path(__file__).with_name("guest")
EXTENSION = "coppice_worker.WeightUpdates"
ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
INHERITED = (
    *("HOME", "XDG_CACHE_HOME", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "CC", "CXX"),
    *("CUDA_HOME", "CUDA_DEVICE_ORDER", "TRITON_CACHE_DIR", "OMP_NUM_THREADS"),
)
TUNING_PREFIXES, SECRET_SUFFIXES = ("VLLM_", "NCCL_"), ("KEY", "TOKEN", "SECRET", "PASSWORD")


def server_arguments(serving: Serving, port: int) -> list[str]:
    config = serving.config.vllm
    options: dict[str, object] = {
        "served-model-name": serving.name,
        "host": "127.0.0.1",
        "port": port,
        "dtype": dtype_of(serving.config, on_gpu=bool(serving.gpus)),
        "kv-cache-dtype": config.kv_cache_dtype,
        "tensor-parallel-size": config.tensor_parallel,
        "max-model-len": serving.server_context,
        "max-num-seqs": serving.config.max_batch + 1,  # The canary has a place of its own,
        "scheduling-policy": "priority",  # and does not queue for it.
        "max-logprobs": max(1, serving.top_logprobs),
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",  # The model's own could change the distribution.
        "load-format": "safetensors",
        "worker-extension-cls": EXTENSION,
    }
    switches = ["disable-uvicorn-access-log"]
    if serving.takes_images and serving.processor:
        switches.append("enable-scale-out")
        options["max-logprobs"] = serving.top_logprobs + 1
        options["limit-mm-per-prompt"] = json.dumps({"video": 0})
        if kwargs := serving.processor.kwargs:  # By these it sets room aside for the largest image.
            options["mm-processor-kwargs"] = json.dumps(kwargs)
    else:  # A multimodal class would want its tokenizer to try out its towers. Other classes ignore the second.
        switches += ["skip-tokenizer-init", "language-model-only"]
    if is_trusted(serving.folder):
        switches.append("trust-remote-code")
    if not serving.gpus:
        options["block-size"] = 32
        switches.append("enforce-eager")
    elif share := serving.memory_share or config.memory_share:
        options["gpu-memory-utilization"] = share
    if serving.lora_rank:
        if not (rank := adapter_room(serving.lora_rank)):
            raise CoppiceError(f"lora.rank: vLLM takes no adapter of a rank above {LORA_RANKS[-1]}.")
        switches.append("enable-lora")
        options["max-lora-rank"], options["max-loras"] = rank, adapter_slots(serving.live_versions)
        # One that was evicted would be read again, from a folder that may be gone by then.
        options["max-cpu-loras"] = 2 * (serving.live_versions + 1)
    return [
        *("-m", ENTRY_POINT, f"--model={serving.folder.absolute()}"),
        *(f"--{name}={value}" for name, value in options.items()),
        *(f"--{name}" for name in switches),
        # Or it would keep room for an adapter on every expert, and adapt the head in every pass.
        *(["--lora-target-modules", *serving.lora_layers] if serving.lora_layers else []),
    ]


def server_variables(serving: Serving, python: Path, scratch: Path) -> dict[str, str]:
    """None of the job's secrets. What the operator has set for vLLM or NCCL gets through."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED or (name.startswith(TUNING_PREFIXES) and not name.endswith(SECRET_SUFFIXES))
    }
    defaults = {"VLLM_LOG_STATS_INTERVAL": "60", "NCCL_SOCKET_IFNAME": "lo"}
    if not serving.gpus:
        defaults |= {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "TORCH_COMPILE_DISABLE": "1",  # Or its first call would spend a minute in a C++ compiler.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The cores are shared with the learner.
            "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2)),
        }
    return {
        **defaults,
        **inherited,
        "PATH": server_path(python),
        "PYTHONPATH": str(GUEST),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),
        "CUDA_VISIBLE_DEVICES": ",".join(serving.gpus),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "NO_COLOR": "1",
    }
