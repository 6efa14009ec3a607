"""The memory that a wide upload takes in the web server and in Postgres, on an instance of its own. It needs Linux."""

import csv
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from tests.support.instance import Instance

MB = 10**6


def write_rows(file: Path, rows: int, width: int) -> None:
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(50_000)]
    texts = (" ".join(chance.choices(words, k=width // 9)) for _ in range(rows))
    with file.open("w", newline="") as out:
        if file.suffix == ".csv":
            csv.writer(out).writerows([["prompt", "answer"], *([text, "a"] for text in texts)])
        else:
            out.writelines(json.dumps({"prompt": text, "answer": "a"}) + "\n" for text in texts)


def private_bytes(up: psutil.Process) -> tuple[int, int]:
    """The web server's, and Postgres's. Its shared buffers have a fixed size."""
    web = postgres = 0
    for each in up.children(recursive=True):
        with suppress(psutil.Error):
            size = each.memory_info().rss - each.memory_info().shared
            web += size * ("webapp.local.web" in each.cmdline())
            postgres += size * each.name().startswith("postgres")
    return web, postgres


def main(rows: int = 2000, width: int = 100_000) -> None:
    print(
        "| File | MB | Web server's rise, MB | Postgres's, MB | In all, of the file |\n|---|---|---|---|---|"
    )
    for name in ("rows.jsonl", "rows.csv"):
        with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
            write_rows(file := Path(folder) / name, rows, width)
            with (
                Instance(Path(folder) / "home") as instance,
                file.open("rb") as body,
                ThreadPoolExecutor(1) as pool,
            ):
                samples = [private_bytes(up := psutil.Process(instance.process.pid))]
                sent = pool.submit(
                    instance.api.post, "datasets/", data={"name": name}, files={"file": body}, timeout=600
                )
                while not sent.done():
                    samples.append(private_bytes(up))
                    time.sleep(0.005)
                sent.result().raise_for_status()
            web, postgres = (max(each) - each[0] for each in zip(*samples, strict=True))
            size = file.stat().st_size
            print(
                f"| {name} | {size / MB:.0f} | {web / MB:.0f} | {postgres / MB:.0f} | {(web + postgres) / size:.1f} |"
            )


if __name__ == "__main__":
    typer.run(main)
