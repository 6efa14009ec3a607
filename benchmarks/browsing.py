"""How fast pages answer with many rollouts stored: `python -m benchmarks.browsing [--home FOLDER]`."""

import argparse
import math
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import httpx
import psutil
from playwright.sync_api import sync_playwright

from benchmarks import browsing_rows as rows
from benchmarks.browsing_load import MARKER
from tests.support.instance import Instance
from webapp.local.services import discard_data

PAGE_MS, CURVE_MS, FRAMES, DELETION_SECONDS = 300, 2000, 120, 900
SEARCHES: dict[str, dict[str, Any]] = {
    "common term": {"text": rows.COMMON},
    "rare term": {"text": rows.RARE},
    "absent term": {"text": "quokka"},
    "phrase that begins mid-run": {"text": rows.HACK},
    "rare phrase of ordinary words": {"text": "exception dictionary"},
    "rare pattern": {"pattern": "zug(zwang|spitze)"},
    "rare tool": {"tool": "shell"},
    "reward and stop reason": {"reward_max": 0.1, "stop_reason": "length"},
}
TABLES: dict[str, dict[str, Any]] = {
    "by best held-out reward": {"sort": "-best"},
    "by a setting": {"sort": "optimizer.learning_rate", "column": "optimizer.learning_rate"},
    "by a metric, with three filters and four columns": {
        "sort": "-entropy",
        "tag": "even",
        "where": ["best > 0.85", "seed = 1"],
        "column": ["entropy", "seed", "optimizer.learning_rate", "eval.tasks"],
    },
}
REPEATED_WORD = {"pattern": r"\b(\w+) \1 \1\b"}
# Moves the pointer over a chart in each frame, as a person does who reads it.
SWEEP = """async ([chart, frames]) => {
  const [box, times] = [chart.getBoundingClientRect(), []];
  for (let frame = 0; frame <= frames; frame++) {
    const place = { clientX: box.left + (box.width * frame) / frames, clientY: box.top + 20, movementX: 1 };
    chart.dispatchEvent(new MouseEvent("mousemove", { ...place, bubbles: true }));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, frame) => time - times[frame]);
}"""


def requests_of(instance: Any, run: rows.RunShape) -> Iterator[tuple[str, str, int | None]]:
    """Each one's name, path, and goal in milliseconds."""
    page, middle, admin = f"/runs/{run.id}/", run.steps // 2, "/admin/trajectories/"
    rollout = instance.get(f"runs/{run.id}/rollouts/", step=middle)["results"][0]
    pages = {
        "Runs": "/",
        **{f"Runs: {name}": f"/?{urlencode(asked, doseq=True)}" for name, asked in TABLES.items()},
        "REST: 100 runs": "/api/v1/runs/",
        "Storage": "/storage/",
        "What deleting the run would take": f"/records/delete/?run={run.id}",
        "Run": page,
        "A step's groups": f"{page}rollouts/?step={middle}",
        "Group": f"/groups/{rollout['group']}/",
        "Rollout": f"/rollouts/{rollout['id']}/",
        "Tokens": f"/rollouts/{rollout['id']}/tokens/",
        "Task": f"{page}tasks/3/",
        "Pass rates": f"{page}pass-rates/",
        "Search: the best of each group": f"{page}search/?best=true",
        "All of a run's rollouts": f"{page}search/",
        "REST: a run's rollouts": f"/api/v1{page}rollouts/",
        **{f"Search: {name}": f"{page}search/?{urlencode(asked)}" for name, asked in SEARCHES.items()},
        "Search: that phrase, oldest first": f"{page}search/?{urlencode({'text': rows.HACK})}&order=oldest",
        "REST, all runs: common term": f"/api/v1/rollouts/?text={rows.COMMON}",
        "REST, all runs: rare term": f"/api/v1/rollouts/?text={rows.RARE}",
        "Admin: rollouts": f"{admin}rollout/",
        "Admin: of a run, by stop reason": f"{admin}rollout/?run__id__exact={run.id}&stop_reason=length",
        "Admin: unscored": f"{admin}rollout/?reward=Unscored",
        "Admin: common term": f"{admin}rollout/?q={rows.COMMON}",
        "Admin: rare term": f"{admin}rollout/?q={rows.RARE}",
        "Admin: a rollout": f"{admin}rollout/{rollout['id']}/change/",
        "Admin: groups": f"{admin}group/",
        "Admin: calls": f"{admin}call/",
    }
    yield from ((name, path, PAGE_MS) for name, path in pages.items())
    yield "Search: repeated word (pattern)", f"{page}search/?{urlencode(REPEATED_WORD)}", PAGE_MS
    for name, asked in {**SEARCHES, "repeated word (pattern)": REPEATED_WORD}.items():
        yield f"Curve: {name}", f"/api/v1{page}rollouts/curve/?{urlencode(asked)}", CURVE_MS


def report(name: str, times: list[float], goal: int | None, note: str = "") -> None:
    slow = sorted(times)[math.ceil(0.95 * len(times)) - 1]
    verdict = "" if goal is None else f"{goal:,}{'' if slow <= goal else ', missed'}"
    print(f"| {name}{note} | {statistics.median(times):,.0f} | {slow:,.0f} | {verdict} |", flush=True)


def time_request(client: httpx.Client, name: str, path: str, goal: int | None, repeats: int) -> None:
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        response = client.get(path).raise_for_status()
        times.append(1000 * (time.perf_counter() - began))
    examined = response.json()["examined"] if "/curve/" in path else 1
    note = f", from {examined:.1%} of the groups" if examined < 1 else ""
    report(name, times[1:], goal, note + ", cut short" * ("Keep searching" in response.text))


def time_chart(client: httpx.Client, url: str, run: rows.RunShape) -> None:
    with sync_playwright() as playwright:
        executable = os.environ.get("COPPICE_CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(
            executable_path=executable, args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1280, "height": 1200})
        page.context.add_cookies(
            [{"name": name, "value": value, "url": url} for name, value in client.cookies.items()]
        )
        times = []
        for _ in range(3):
            began = time.perf_counter()
            page.goto(f"{url}/runs/{run.id}/")
            chart = page.wait_for_selector("#reward-chart .u-over")
            times.append(1000 * (time.perf_counter() - began))
        report(f"Chromium: the chart of {run.steps:,} steps is drawn", times, None)
        page.locator("#reward-chart").scroll_into_view_if_needed()
        page.wait_for_timeout(1000)
        report("Chromium: a frame, as the pointer crosses it", page.evaluate(SWEEP, [chart, FRAMES]), 34)
        browser.close()


def time_export(client: httpx.Client, instance: Any, run: rows.RunShape) -> None:
    def memory() -> int:
        return sum(each.memory_info().rss for each in processes)

    up = psutil.Process(instance.process.pid)
    processes = [each for each in [up, *up.children(recursive=True)] if "python" in each.name()]
    began, before, size = time.perf_counter(), memory(), 0
    peak = before
    with client.stream("GET", f"/api/v1/runs/{run.id}/rollouts/export/") as response:
        for chunk in response.raise_for_status().iter_bytes(2**22):
            size, peak = size + len(chunk), max(peak, memory())
    took, grown = time.perf_counter() - began, (peak - before) / 2**20
    print(
        f"\nExporting the run: {size / 2**20:,.0f} MiB in {took:.0f} s. The server grew by {grown:.0f} MiB."
    )


def time_deletion(client: httpx.Client, instance: Any, run: rows.RunShape) -> None:
    """Another run's pages are asked for without a pause, for as long as the large one is being freed."""
    other = f"/runs/{run.id + 1}/"
    paths = {"Runs": "/?sort=-best", "another run": other, "its search": f"{other}search/?text={rows.COMMON}"}
    paths["all rollouts, by REST"] = "/api/v1/rollouts/"
    times: dict[str, list[float]] = {name: [] for name in paths}
    count = f"SELECT count(*) FROM trajectories_rollout WHERE run_id = {run.id}"
    (instance.home / MARKER).write_text("")  # A kept home must be filled again.
    rollouts, began = instance.query(count)[0][0], time.perf_counter()
    instance.api.delete(f"runs/{run.id}/").raise_for_status()
    report(f"Deleting the run of {rollouts:,} rollouts", [1000 * (time.perf_counter() - began)], None)
    while not times["Runs"] or instance.query(f"SELECT 1 FROM runs_run WHERE id = {run.id}"):
        if time.perf_counter() - began > DELETION_SECONDS:
            raise SystemExit(f"The run was not freed within {DELETION_SECONDS} s.")
        for name, path in paths.items():
            asked = time.perf_counter()
            client.get(path).raise_for_status()
            times[name].append(1000 * (time.perf_counter() - asked))
    took = time.perf_counter() - began
    for name, each in times.items():
        report(f"Meanwhile: {name}", each, PAGE_MS, f", {len(each)} times, at worst {max(each):,.0f}")
    print(f"\nFreeing it took {took:.0f} s, and left {instance.query(count)[0][0]} of its rollouts.")


@contextmanager
def loaded_instance(kept: Path | None, rollouts: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
        instance = Instance(kept.resolve() if kept else Path(folder) / "home")
        try:
            load = [sys.executable, "-m", "benchmarks.browsing_load", str(instance.home), str(rollouts)]
            if subprocess.run(load, env=instance.env).returncode:
                raise SystemExit(1)
            yield instance.start()
        finally:
            if instance.process:
                instance.stop()
            if not kept:
                discard_data(instance.home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=1_000_000, help="A tenth of them are in one run.")
    parser.add_argument("--home", type=Path, help="Keeps the rollouts here, for the next time.")
    parser.add_argument("--repeats", type=int, default=20, help="Of each page, after one that is not timed.")
    parser.add_argument("--only", default="", help="Only the requests whose names begin so, such as Runs.")
    parser.add_argument(
        "--no-deletion", action="store_true", help="Deleting, which is last, spoils a kept home."
    )
    options = parser.parse_args()
    run = next(shape for shape in rows.run_shapes(options.rollouts) if shape.is_large)
    runs = len(rows.run_shapes(options.rollouts))
    with (
        loaded_instance(options.home, options.rollouts) as instance,
        httpx.Client(base_url=instance.url, timeout=60, trust_env=False) as client,
    ):
        client.get(instance.sign_in_url)
        print(
            f"{platform.machine()}, {psutil.cpu_count()} cores, {options.rollouts:,} rollouts in {runs:,} runs\n"
        )
        print("| Request | Median, ms | 95th percentile, ms | Goal, ms |\n|---|--:|--:|--:|")
        for name, path, goal in requests_of(instance, run):
            if name.startswith(options.only):
                time_request(client, name, path, goal, options.repeats)
        if not options.only:
            time_chart(client, instance.url, run)
            time_export(client, instance, run)
        if not options.no_deletion:
            time_deletion(client, instance, run)


if __name__ == "__main__":
    main()
