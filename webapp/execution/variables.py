"""What every job's process is started with. It needs no Django, so benchmarks can give other trainers the same."""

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
