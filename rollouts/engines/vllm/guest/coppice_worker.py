"""Lets a vLLM worker take full weights, and say what it took of them or of an adapter.

Put this file on the server's PYTHONPATH and pass `--worker-extension-cls coppice_worker.WeightUpdates`.
It imports nothing of Coppice's. vLLM mixes the class into its worker, so every name has a prefix, and
`/collective_rpc` calls its methods with strings.
"""

import ctypes
import functools
import json
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

JOIN_TIMEOUT, TRANSFER_TIMEOUT = timedelta(seconds=60), timedelta(seconds=900)
Answer = dict[str, Any]
Named = tuple[str, torch.Tensor]


def address_towards(host: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first.
    with socket.socket(family, kind) as route:
        route.connect(address)
        return family, route.getsockname()[0]


def join_group(store: Any, backend: str, rank: int, size: int, address: str) -> Any:
    """Made directly, so that torch's default group, which both sides may be using, knows nothing of it."""
    backends: Any = dist
    if backend == "nccl":
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = TRANSFER_TIMEOUT
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._devices, options._timeout = [backends.ProcessGroupGloo.create_device(address)], JOIN_TIMEOUT
    return backends.ProcessGroupGloo(store, rank, size, options)


def broadcast(group: Any, tensor: torch.Tensor) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank, options.timeout = 0, TRANSFER_TIMEOUT
    return group.broadcast([tensor.view(-1).view(torch.uint8)], options)


def nccl_version() -> str | None:
    """Of the library that is loaded, which need not be the one that torch was built with."""
    if not torch.cuda.is_available():
        return None
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except OSError:  # It is linked into torch.
        return ".".join(map(str, torch.cuda.nccl.version()))
    return f"{code.value // 10_000}.{code.value // 100 % 100}.{code.value % 100}"


def _keep_cpu_kernels_for_experts() -> None:
    """Under LoRA, 0.32 picks Triton's kernels even for experts that have no adapter, and a CPU has none."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    complete = FusedMoEConfig.__post_init__

    def completed(experts: Any) -> None:
        lora = get_current_vllm_config().lora_config
        if lora and lora.target_modules and "experts" not in lora.target_modules:
            experts.is_lora_enabled = False
        complete(experts)

    FusedMoEConfig.__post_init__ = completed


def _answering(method: Callable[..., Answer]) -> Callable[..., Answer]:
    """An exception would take a server with several workers down, and hide its cause from the caller."""

    @functools.wraps(method)
    def answer(*args: Any, **kwargs: Any) -> Answer:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}

    return answer


class WeightUpdates:
    coppice_is_changed = False
    coppice_group: Any = None

    @_answering
    def coppice_restore(self: Any) -> Answer:
        """Goes back to the model that the server was started with."""
        if self.coppice_is_changed:
            self.coppice_reload(None)
            self.coppice_is_changed = False
        return {}

    @_answering
    def coppice_allow_probes(self: Any) -> Answer:
        """vLLM adapts the head by one index for each request, which does not fit the rows of a whole prompt.

        On a CPU it dies of them, and on a GPU it can write out of bounds. Those rows pass unadapted instead, which
        is right for any adapter that leaves the head alone. The answer says what else this file can do.
        """
        from vllm.lora.layers import LogitsProcessorWithLoRA

        def adapt_logits(kernels: Any, logits: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if len(kernels.sampler_indices) in (1, len(logits)):
                type(kernels).add_lora_logits(kernels, logits, *args, **kwargs)

        for layer in self.get_model().modules():
            if isinstance(layer, LogitsProcessorWithLoRA):
                layer.punica_wrapper.add_lora_logits = functools.partial(adapt_logits, layer.punica_wrapper)
        return {"nccl": nccl_version(), "lists_ignored_layers": True}

    @_answering
    def coppice_ignored_layers(self: Any) -> Answer:
        """Of the newest adapter. vLLM checks only the last part of a name, and drops what then fits no layer."""
        model = self.get_model()
        manager, adapters = model.lora_manager, model.lora_manager.list_adapters()
        adapter = adapters[max(adapters)]
        applied = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        # vLLM folds a name that ends in base_layer into the experts that it belongs to.
        layers = {name: each for name, each in adapter.loras.items() if not name.endswith(".base_layer")}
        ignored = [name for name, each in layers.items() if id(each) not in applied]
        # In the larger Gemma 4 models one matrix makes keys and values, and 0.32 adapts it for the keys alone.
        if getattr(self.model_config.hf_text_config, "attention_k_eq_v", False) and not any(
            hasattr(each, "lora_packed_modules") for each in model.modules()
        ):
            ignored += [
                f"{name.removesuffix('qkv_proj')}k_proj, where it makes values"
                for name, each in layers.items()
                if name.endswith("qkv_proj") and each.lora_a[1] is not None and each.lora_a[2] is None
            ]
        return {"layers": ignored}

    @_answering
    def coppice_load_folder(self: Any, folder: str) -> Answer:
        if not (files := sorted(Path(folder).glob("*.safetensors"))):
            raise FileNotFoundError(f"the server sees no safetensors file in {folder}")
        if (index := Path(folder, "model.safetensors.index.json")).exists():
            files = sorted(
                {Path(folder, name) for name in json.loads(index.read_text())["weight_map"].values()}
            )

        def stored() -> Iterator[Named]:
            for file in files:
                with safe_open(file, "pt") as tensors:
                    yield from ((name, tensors.get_tensor(name)) for name in sorted(tensors.keys()))

        return {"checksum": self.coppice_load(stored())}

    @_answering
    def coppice_join(self: Any, host: str, port: str, backend: str, size: str) -> Answer:
        """The sender has rank 0."""
        if self.coppice_group is not None:
            self.coppice_group.abort()
        store = dist.TCPStore(host, int(port), timeout=JOIN_TIMEOUT)
        self.coppice_group = join_group(store, backend, 1 + self.rank, int(size), address_towards(host)[1])
        self.coppice_device = self.device if backend == "nccl" else "cpu"
        return {}

    @_answering
    def coppice_receive(self: Any, manifest: str) -> Answer:
        """`manifest` has each tensor's name, dtype and shape, in the order in which they are sent."""

        def received() -> Iterator[Named]:
            for name, dtype, shape in json.loads(manifest):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self.coppice_device)
                broadcast(self.coppice_group, tensor).wait()
                yield name, tensor

        return {"checksum": self.coppice_load(received())}

    def coppice_load(self: Any, tensors: Iterable[Named]) -> int:
        """Returns the checksum of what the model took: the sum of its bits, read as 16-bit integers."""
        checksum = 0

        def summed() -> Iterator[Named]:
            nonlocal checksum
            for name, tensor in tensors:
                parts = tensor.flatten().view(torch.int16).split(2**24)
                checksum += sum(int(part.sum(dtype=torch.int64)) for part in parts)
                yield name, tensor

        self.coppice_is_changed = True
        self.coppice_reload(summed())
        return checksum

    def coppice_reload(self: Any, tensors: Iterable[Named] | None) -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        self.reload_weights(weights_iterator=tensors)
        # A tied head is in no checkpoint, so the reload passes over it, and it keeps a packed copy of the old.
        if getattr(self.model_config.hf_text_config, "tie_word_embeddings", False):
            for layer in self.get_model().modules():
                if isinstance(layer, ParallelLMHead):
                    layer.quant_method.process_weights_after_loading(layer)
        if (
            self.device.type == "cpu"
        ):  # Its kernels read experts in a packed layout, which only a first load gives.
            for layer in self.get_model().modules():
                if "w13_weight" in dict(layer.named_parameters(recurse=False)):
                    layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


# A worker imports this file before it builds its model. Coppice imports it too, without vLLM.
if "vllm" in sys.modules and not torch.cuda.is_available():
    _keep_cpu_kernels_for_experts()
