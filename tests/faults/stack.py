"""An instance for faults to happen to. It remembers every process that it has had, and signals no other."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import psycopg

from tests.faults.judge import Judge
from tests.support.instance import COPPICE, Instance, arguments_of
from tests.support.waiting import is_alive, wait_until

PATIENCE_SECONDS = 240
DISK_MEGABYTES = 64


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


class Stack(Instance):
    def __init__(self, folder, lease_seconds):
        self.tripwire = folder / "tripwire"
        path = [str(Path(__file__).with_name("tripwire")), os.environ.get("PYTHONPATH")]
        super().__init__(
            folder / "home",
            COPPICE_LEASE_SECONDS=str(lease_seconds),
            COPPICE_SLOTS="2",
            OMP_NUM_THREADS="1",
            PYTHONPATH=os.pathsep.join(filter(None, path)),
            TRIPWIRE=str(self.tripwire),
        )
        self.disk, self.has_own_disk = self.home / "runs", False
        self._seen, self._spare, self.judge = set(), None, Judge()

    def __enter__(self):
        self.disk.mkdir(parents=True)
        with contextlib.suppress(OSError):  # Only root may, and not in every container.
            mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_MEGABYTES}m", "tmpfs", self.disk]
            self.has_own_disk = subprocess.run(mount, capture_output=True, timeout=30).returncode == 0
        return super().__enter__()

    def discard(self):
        try:
            self.kill(self.alive() if self.process else [])
            super().discard()
        finally:
            self.judge.close()
            if self.has_own_disk:
                subprocess.run(["umount", "--lazy", self.disk], timeout=30)

    def alive(self, *words):
        """Its processes whose command lines have all these arguments, orphans included."""
        for root in (self.process, self._spare):
            if root and root.poll() is None:
                self._seen.add(psutil.Process(root.pid))
        self._seen = set(filter(is_alive, self._seen))
        below = {}
        for process in psutil.process_iter(["ppid"]):
            below.setdefault(process.info["ppid"], []).append(process)
        unvisited = list(self._seen)
        while unvisited:
            new = [each for each in below.get(unvisited.pop().pid, []) if each not in self._seen]
            self._seen.update(new)
            unvisited += new
        found = []
        for process in sorted(self._seen, key=lambda each: each.pid):
            with contextlib.suppress(psutil.Error):
                if is_alive(process) and set(words) <= set(arguments_of(process)):
                    found.append(process)
        return found

    def server(self, *names):
        return next(
            each for each in psutil.Process(self.process.pid).children() if name_of(each).startswith(names)
        )

    def send(self, processes, action):
        own = self.alive()
        assert not any(is_alive(each) and each not in own for each in processes)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)

    def kill(self, processes):
        """All at one moment, so that none clears up after another."""
        self.send(processes, psutil.Process.suspend)
        self.send(processes, psutil.Process.kill)
        self.wait_until_gone(processes)

    def wait_until_gone(self, processes):
        def left():
            return [f"{each.pid} {name_of(each)}" for each in processes if is_alive(each)]

        wait_until(lambda: not left(), PATIENCE_SECONDS, lambda: f"These processes are left: {left()}")

    def add_worker(self):
        """A second one, for a run to move to."""
        if not self._spare or self._spare.poll() is not None:
            with (self.home / "logs" / "spare.log").open("a") as log:
                command = [*COPPICE, "worker", "--name", "spare"]
                self._spare = subprocess.Popen(
                    command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        up = "SELECT name FROM workers_worker WHERE accepting AND seen_at > now() - interval '3 s'"
        wait_until(lambda: len(self.ask(up)) == 2, PATIENCE_SECONDS, "The second worker is not up.")

    def shut_down(self):
        """In good order, after which nothing may be left."""
        processes = self.alive()
        if self._spare:
            self._spare.terminate()
            self._spare.wait(PATIENCE_SECONDS)
        assert self.stop(signal.SIGTERM) == 0, self.output
        self.wait_until_gone(processes)

    def ask(self, sql, *values):
        """A query that outlasts a restart of Postgres."""

        def answer():
            with contextlib.suppress(psycopg.OperationalError):
                return [self.query(sql, *values)]

        return wait_until(answer, PATIENCE_SECONDS, lambda: f"Postgres is away.\n{self.output}")[0]

    def evidence(self, run):
        logs = [
            *(self.home / "logs").glob("[ws]*.log"),
            *sorted((self.disk / str(run)).rglob("*.log"), key=os.path.getmtime)[-3:],
        ]
        tails = [f"--- {log}\n{log.read_text(errors='replace')[-2500:]}" for log in logs]
        return "\n".join([f"--- coppice up\n{self.output[-2500:]}", *tails])
