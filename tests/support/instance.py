"""A real `coppice up`, for tests that go through the whole service."""

import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from tests.support.waiting import is_alive, wait_until
from webapp.local.services import RECORD, Services, discard_data

COPPICE = [
    sys.executable,
    "-P",
    "-m",
    "webapp.cli",
]  # As the installed command, it imports nothing from its folder.
CUSTOM_PROVIDER = Path(__file__).parents[2] / "examples" / "custom_provider"
ENDED = ("succeeded", "failed", "stopped")
ROWS = [{"text": f"name a colour {number}"} for number in range(24)]
# Any text has a share of vowels, so even a model with random weights gets groups that are not flat.
VOWELS = (
    "def reward(completion):\n    return sum(c in 'aeiou' for c in completion) / max(len(completion), 1)\n"
)


def arguments_of(process):
    """A forked job has a title in their place."""
    return " ".join(process.cmdline()).split()


class Instance:
    def __init__(self, home, **variables):
        self.home = Path(home)
        inherited = set(os.environ) - {"DJANGO_SETTINGS_MODULE", "DATABASE_URL", "REDIS_URL", "COPPICE_TOKEN"}
        inherited -= {"COPPICE_URL"}
        self.env = {name: os.environ[name] for name in inherited} | {"COPPICE_HOME": str(home)} | variables
        self.process = self.api = self.url = self.sign_in_url = self.token = None
        self._output = self.home.with_name(f"{self.home.name}.out")

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.discard()
            raise

    def __exit__(self, *_):
        self.discard()

    @property
    def output(self):
        return self._output.read_text()

    def spawn(self, *options):
        """Starts `coppice up` on a free port, without waiting for it."""
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*COPPICE, "up", "--port", "0", *options],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def start(self, *options):
        def link():
            assert self.process.poll() is None, self.output
            return re.search(r"(http://\S+?)/sign-in/\S+(?=\n)", self.output)

        self.spawn(*options)
        found = wait_until(link, 180, lambda: self.output)
        self.sign_in_url, self.url = found[0], found[1]
        self.token = self.token or self.command("token", check=True).stdout.strip()
        self.headers = {"Authorization": f"Bearer {self.token}"}
        self.api = httpx.Client(
            base_url=f"{self.url}/api/v1/", headers=self.headers, timeout=30, trust_env=False
        )
        return self

    def stop(self, stop_signal=signal.SIGINT):
        """The exit code of `coppice up`."""
        if self.api:
            self.api.close()
        self.process.send_signal(stop_signal)
        try:
            return self.process.wait(90)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise

    def discard(self):
        if self.process:
            self.stop()
        discard_data(self.home)

    def command(self, *arguments, timeout=120, **options):
        """Runs another `coppice` command on this home."""
        command = [*COPPICE, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=timeout, **options
        )

    @contextmanager
    def worker(self, name, queues, **variables):
        """Another `coppice worker`, once it has announced itself. It is asked to end when the block does."""

        def is_up():
            assert process.poll() is None, log.read_text()
            return any(each["name"] == name and each["is_up"] for each in self.results("workers/"))

        log, command = (
            self.home / "logs" / f"{name}.log",
            [*COPPICE, "worker", "--name", name, "--queues", queues],
        )
        with log.open("w") as output:
            process = psutil.Popen(
                command, env=self.env | variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        try:
            wait_until(is_up, 60, log.read_text)
            yield process
        finally:
            process.terminate()
            process.wait(90)

    @contextmanager
    def starting_no_job(self):
        """Freezes the worker, for a test of what is shown before a job begins: that may last only an instant."""
        [worker] = self.processes("webapp.cli", "worker")
        worker.suspend()
        try:
            yield
        finally:
            worker.resume()

    @property
    def services(self):
        return Services(**json.loads((self.home / RECORD).read_text()))

    def query(self, sql, *values):
        with psycopg.connect(self.services.database_url) as database:
            return database.execute(sql, values).fetchall()

    def processes(self, *words):
        """The live descendants of `coppice up` whose command lines have all these arguments."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            try:
                if is_alive(process) and set(words) <= set(arguments_of(process)):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found

    def job_processes(self, run):
        return [
            each
            for each in self.processes("webapp.execution.child")
            if arguments_of(each)[-3:-1] == ["runs.run", str(run)]
        ]

    def get(self, path, **params):
        response = self.api.get(path, params=params or None)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, **body):
        response = self.api.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def results(self, path, **params):
        """Every page of a list."""
        page = self.get(path, **params)
        return page["results"] + (self.results(page["next"]) if page["next"] else [])

    def upload(self, rows=ROWS, name="tasks"):
        """The new dataset's id."""
        content = "\n".join(map(json.dumps, rows)).encode()
        response = self.api.post("datasets/", data={"name": name}, files={"file": (f"{name}.jsonl", content)})
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def create_environment(self, name="vowels", **fields):
        """The new environment's id. Unless told otherwise it rewards vowels, and has four held-out tasks."""
        if "dataset" not in fields:
            fields = {"dataset": self.upload(), "eval_dataset": self.upload(ROWS[:4], "held-out"), **fields}
        defaults = {
            "prompt": {"user": "{{ text }}"},
            "rewards": [{"kind": "python", "name": "vowels", "code": VOWELS}],
        }
        return self.post("environments/", name=name, **defaults | fields)["id"]

    def launch(self, environment, model, name="run", **config):
        """The id of a new, small training run."""
        small = {"steps": 3, "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 6}}
        config = {"model": str(model), **small, **config}
        return self.post("runs/", name=name, environment=environment, config=config)["id"]

    def wait_for(self, run, *statuses, step=None, seconds=120):
        """The run, once it has one of `statuses` or has finished `step`. By default, once it has ended."""
        statuses = statuses or (() if step else ENDED)

        def reached():
            record = self.get(f"runs/{run}/")
            if record["status"] in statuses or (step and record["step"] >= step):
                return record
            assert record["status"] not in ENDED, f"{record['status']}: {record['error']}"
            return None

        return wait_until(reached, seconds, lambda: self.get(f"runs/{run}/"))


def with_custom_provider(folder):
    """A PYTHONPATH on which the example package counts as installed, with the entry points that it declares."""
    project = tomllib.loads((CUSTOM_PROVIDER / "pyproject.toml").read_text())["project"]
    metadata = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            file.writelines([f"[{group}]\n", *(f"{name} = {value}\n" for name, value in entries.items())])
    return os.pathsep.join(filter(None, [str(folder), str(CUSTOM_PROVIDER), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def instance(tmp_path_factory):
    path = with_custom_provider(tmp_path_factory.mktemp("packages"))
    with Instance(
        tmp_path_factory.mktemp("instance") / "home",
        COPPICE_SLOTS="2",
        COPPICE_WEBHOOK_HOSTS="127.0.0.1",
        PYTHONPATH=path,
    ) as running:
        yield running
