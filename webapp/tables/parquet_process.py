"""Reads Parquet in a process of its own, because one wrong byte in a footer can make pyarrow abort."""

import contextlib
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

from rollouts.errors import InvalidInput, TooLarge
from webapp.tables.table import Table, invalid, too_large

MAX_SECONDS = 300
# For a file whose footer understates its size.
MAX_MEMORY_BYTES = 8 * 2**30
OUT_OF_MEMORY = 3


def read_parquet_apart(content: bytes) -> Table:
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=content,
            capture_output=True,
            timeout=MAX_SECONDS,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},  # The default one reserves gigabytes.
        )
    except subprocess.TimeoutExpired:
        raise too_large(f"the Parquet file takes longer to read than the limit of {MAX_SECONDS} s") from None
    if ended.returncode == OUT_OF_MEMORY:
        raise too_large(
            f"the Parquet file needs more than the limit of {MAX_MEMORY_BYTES // 2**30} GiB of memory"
        )
    if ended.returncode:
        cause = (
            ended.stderr.decode(errors="replace").strip().rpartition("\n")[2].strip().removeprefix("what():")
        )
        raise invalid(f"the Parquet file is damaged: {cause.strip()[:200] or 'its reader was killed'}")
    result = json.loads(ended.stdout)
    if "problems" in result:
        raise (TooLarge if result["too_large"] else InvalidInput)(result["problems"])
    return Table(**result)


def _serve() -> None:
    from webapp.tables.parquet import read_parquet

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        print(json.dumps(vars(read_parquet(sys.stdin.buffer.read()))))
    except InvalidInput as error:
        print(json.dumps({"problems": error.problems, "too_large": isinstance(error, TooLarge)}))
    except MemoryError:
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    _serve()
