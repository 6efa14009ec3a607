"""What every job's process is started with. It needs no Django, so benchmarks can give other trainers the same."""

import os

JOB_VARIABLES = {
    # torch then asks for huge pages, which spares most page faults on gradients and logits.
    "THP_MEM_ALLOC_ENABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

# Left alone, glibc gives each large tensor back to the kernel, and the page faults of getting it again cost a CPU
# learner about as much as its arithmetic. These make it reuse its memory, and must be set before a process starts.
_GLIBC = {
    "mmap_max": 0,  # Everything comes from one heap, which never shrinks and is backed by huge pages.
    "arena_max": 1,
    "trim_threshold": 2**40,
    "hugetlb": 1,
    "tcache_count": 0,  # These two hold on to the offcuts of aligned blocks, which then cannot merge.
    "mxfast": 0,
}
CPU_VARIABLES = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _GLIBC.items())}


def job_variables(gpus: str = "") -> dict[str, str]:
    """The worker's own take precedence. A job is handed its secrets, so it needs no key to others'."""
    inherited = {name: value for name, value in os.environ.items() if name != "COPPICE_ENCRYPTION_KEY"}
    usual = JOB_VARIABLES | ({} if gpus else CPU_VARIABLES)
    # The indices are nvidia-smi's, which counts along the bus.
    return usual | inherited | {"CUDA_VISIBLE_DEVICES": gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
