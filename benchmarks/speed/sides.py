"""The three things that can train a `Work`: the whole service, its bare loop, and TRL."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.service import RUN_SECONDS, follow
from benchmarks.speed.agent import declare_provider
from benchmarks.speed.meter import Meter
from benchmarks.speed.results import Measurement
from benchmarks.speed.work import Work
from rollouts.prompts.templates import Prompt, opening_messages
from tests.support.instance import Instance
from webapp.execution.variables import CPU_VARIABLES, JOB_VARIABLES

ROOT = Path(__file__).parents[2]
OURS = JOB_VARIABLES | CPU_VARIABLES
Program = tuple[int, Iterator[dict[str, Any]]]
"""Its process id, and each step's metrics as it ends."""


@dataclass(frozen=True)
class TrlSettings:
    micro_batch: int
    generation: str
    cache_tokens: int
    """What a step needs under continuous batching. Left to itself, its cache takes half of the machine's memory."""
    plain_allocator: bool = False
    """As its users run it. Otherwise it gets the allocator settings of Coppice's jobs."""

    def __str__(self) -> str:
        allocator = "the plain" if self.plain_allocator else "Coppice's"
        return f"micro-batch {self.micro_batch}, {self.generation} generation, {allocator} allocator"


class Sides:
    """Keeps one service for measurements in a row, and stops it before anything else is timed."""

    def __init__(self, folder: Path, trl_environment: Path) -> None:
        self._folder, self._trl_environment = folder, trl_environment
        declare_provider(folder)
        self._path = os.pathsep.join([str(folder), str(ROOT)])
        self._running, self._instance = ExitStack(), None

    def close(self) -> None:
        self._running.close()
        self._instance = None

    def service(self, work: Work) -> Measurement:
        """With one viewer, who follows the run over its websocket."""
        instance, run = self.launch(work)
        with closing(follow(instance, run["id"])) as steps:
            measurement = _measure(instance.process.pid, steps, work.config["steps"])
            list(steps)
        measurement.label = f"service, max_staleness {run['config']['max_staleness']}"
        return measurement

    def launch(self, work: Work) -> tuple[Instance, dict[str, Any]]:
        instance = self._instance = self._instance or self._running.enter_context(
            Instance(Path(tempfile.mkdtemp(dir=self._folder)) / "home", PYTHONPATH=self._path)
        )
        datasets = {
            "dataset": instance.upload(work.rows),
            "eval_dataset": instance.upload(work.held_out, "held-out") if work.held_out else None,
        }
        environment = instance.post("environments/", name="work", **datasets, **work.environment)
        return instance, instance.post(
            "runs/", name="benchmark", environment=environment["id"], config=work.config
        )

    def bare(self, work: Work) -> Measurement:
        variables = OURS | {"PYTHONPATH": self._path}
        with self._program(Path(sys.executable), "bare_side", asdict(work), variables) as (pid, steps):
            return _measure(pid, steps, work.config["steps"])

    def trl(self, work: Work, settings: TrlSettings) -> Measurement:
        with self.trl_program(work, settings) as (pid, steps):
            measurement = _measure(pid, steps, work.config["steps"])
        asked = [str(self._trl_python), "-c", "from importlib.metadata import version; print(version('trl'))"]
        release = subprocess.check_output(asked, text=True, timeout=60).strip()
        measurement.label = f"TRL {release}, {settings}"
        return measurement

    def trl_program(self, work: Work, settings: TrlSettings) -> AbstractContextManager[Program]:
        """It starts when it is entered."""
        if work.config["groups_per_step"] * work.config["group_size"] % settings.micro_batch:
            raise SystemExit(f"A micro-batch of {settings.micro_batch} does not divide a step's rollouts.")
        prompt = Prompt(**work.environment["prompt"] | {"images": []})  # TRL adds them from their own column.
        job = {
            "config": work.config,
            "tasks": [{"row": row, "messages": opening_messages(prompt, row)} for row in work.rows],
            "held_out": [{"row": row, "messages": opening_messages(prompt, row)} for row in work.held_out],
            "rewards": [reward["code"] for reward in work.environment["rewards"]],
            "images": work.environment["prompt"].get("images"),
            "tool": work.environment.get("provider"),
            **asdict(settings),
        }
        variables = ({} if settings.plain_allocator else OURS) | {"PYTHONPATH": str(ROOT)}
        return self._program(self._trl_python, "trl_side", job, variables)

    @functools.cached_property
    def _trl_python(self) -> Path:
        """The newest TRL, on the same torch and transformers as the service."""
        python = self._trl_environment.absolute() / "bin" / "python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", self._trl_environment], check=True, timeout=600)
        pins = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers", "pillow")]
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--upgrade", "trl", *pins], check=True, timeout=3600
        )
        return python

    @contextmanager
    def _program(
        self, python: Path, module: str, job: dict[str, Any], variables: dict[str, str]
    ) -> Iterator[Program]:
        self.close()
        given = Path(tempfile.mkdtemp(dir=self._folder)) / "job.json"
        given.write_text(json.dumps(job))
        with subprocess.Popen(
            [python, "-m", f"benchmarks.speed.{module}", given],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            deadline = threading.Timer(RUN_SECONDS, process.kill)
            deadline.start()
            try:
                yield process.pid, _reported_steps(process, module)
            finally:
                deadline.cancel()
                process.kill()


def _reported_steps(process: subprocess.Popen[str], name: str) -> Iterator[dict[str, Any]]:
    output = []
    for line in process.stdout or ():
        if line.startswith("STEP "):
            yield json.loads(line.removeprefix("STEP "))
        else:
            output.append(line)
    raise SystemExit(f"{name} ended early, with status {process.wait()}:\n{''.join(output[-40:])}")


def _measure(pid: int, steps: Iterator[dict[str, Any]], count: int) -> Measurement:
    """Start-up and the final checkpoint are left out of the time."""
    measured: list[dict[str, Any]] = []
    marks = []
    with Meter(pid) as meter:
        for step in islice(steps, count):
            marks.append(meter.cpu_seconds())
            measured.append(step | {"cpu_seconds": marks[-1] - marks[-2] if measured else None})
            print(f"{step['step_seconds']:.2f}", end=" ", file=sys.stderr, flush=True)
    if len(measured) < count:
        raise SystemExit(f"The run ended after {len(measured)} of {count} steps.")
    return Measurement(measured, meter.peak_bytes / 2**20)
