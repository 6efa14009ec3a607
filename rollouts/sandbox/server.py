"""The sandbox's own program: loads the user's code once, then forks a process for each socket it is sent.

A fork takes a millisecond or two, so a killed process is cheap to replace and a rollout can have its own.
Messages are lines of JSON, and an answer carries its question's number. Nothing here may import torch or start a
thread.
"""

import contextlib
import ctypes
import importlib
import json
import linecache
import os
import random
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

USER_FILE = "<your code>"
PR_SET_PDEATHSIG, PR_CAPBSET_DROP = 1, 24
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1
FORKS = ".forks"
MAX_ERROR_CHARS = 2000


class Channel:
    """One process's end of a conversation. A fork that the user's code makes of it never gets to speak."""

    def __init__(self, connection: socket.socket) -> None:
        self._stream, self._owner, self._question = connection.makefile("rwb"), os.getpid(), 0

    def receive(self) -> Any:
        """None once the other side has hung up."""
        self._question, message = json.loads(self._stream.readline() or "[0, null]")
        return message

    def answer(self, function: Callable[..., Any], arguments: Any = None) -> None:
        failed = False
        try:
            value = function(**(arguments or {}))  # It may itself converse, and so reach a later question.
            line = json.dumps([self._question, {"value": value}])
        except BaseException as error:
            failed = not (isinstance(error, SystemExit) and not error.code)
            line = json.dumps(
                [self._question, {"error": describe_error(error), "spent": isinstance(error, MemoryError)}]
            )
        if os.getpid() != self._owner:
            os._exit(failed)
        self._stream.write(line.encode() + b"\n")
        self._stream.flush()

    def serve(self, host: Any) -> None:
        while request := self.receive():
            self.answer(getattr(host, request["method"]), request["arguments"])

    def close(self) -> None:
        self._stream.close()


def main() -> None:
    # Printing a lone surrogate from a task or a reply would otherwise raise, and cost the rollout its score.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _die_with_parent()
    control = socket.socket(fileno=int(sys.argv[1]))
    channel = Channel(control)
    setup = channel.receive()
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (setup["memory_mb"] * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    host = None

    def load() -> Any:
        nonlocal host
        home = _import_host(setup["host"], setup.get("package")) if setup["host"] else None
        path = _enter_files(**setup["files"]) if "files" in setup else None
        module = load_module(setup["code"], path)
        host = (home or module).Host(module, **setup["options"])
        return host.describe()

    channel.answer(load)
    channel.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        _remove_folders_of_the_dead()
        if os.fork() == 0:
            try:
                control.close()
                _serve(host, socket.socket(fileno=descriptors[0]), isolated=setup["isolated"])
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _import_host(name: str, package: str | None) -> ModuleType:
    """From the folder `package`, if given, without our `__init__`, which needs what a user's interpreter lacks."""
    if package is None:
        return importlib.import_module(name)
    if Path(sys.path[0]).is_relative_to(package):  # This script's folder.
        del sys.path[0]
    sys.modules["rollouts"] = ModuleType("rollouts")
    sys.modules["rollouts"].__path__ = [package]
    host = importlib.import_module(name)
    for ours in [each for each in sys.modules if each.partition(".")[0] == "rollouts"]:
        del sys.modules[ours]  # The user may have a package of that name.
    return host


def _enter_files(folder: str, import_paths: list[str], is_project: bool) -> Path:
    """Returns the path that the user's code takes for its own, so that it finds the files beside it."""
    os.chdir(folder)
    paths = [str(Path.cwd() / each) for each in import_paths]
    if is_project:
        sys.path[:0] = paths
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        _respect_permissions()
    else:
        sys.path += paths
    return Path.cwd() / "user_code.py"


def _respect_permissions() -> None:
    """Root would write to read-only files, so one reply's `DROP TABLE` could change every later reward."""
    if sys.platform == "linux" and os.geteuid() == 0:
        libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
        libc.prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)
        if libc.capget(header, sets := (ctypes.c_uint32 * 6)()) == 0:
            for kind in range(3):  # Effective, permitted and inheritable.
                sets[kind] &= ~(1 << CAP_DAC_OVERRIDE)
            libc.capset(header, sets)


def _serve(host: Any, connection: socket.socket, *, isolated: bool) -> None:
    os.setpgid(0, 0)  # So that whatever the user's code starts is killed with it.
    _die_with_parent()
    connection.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if isolated:
        _die_on_hang_up(connection)
    _enter_own_folder()
    _reseed()
    channel = Channel(connection)
    channel.answer(os.getpid)
    channel.serve(host)


def _enter_own_folder() -> None:
    """So that forks which write a file of the same name never meet. What loading left behind is linked in."""
    shared = Path.cwd()
    folder = shared / FORKS / str(os.getpid())
    folder.mkdir(parents=True)
    for entry in shared.iterdir():
        if entry.name != FORKS:
            (folder / entry.name).symlink_to(entry)
    os.chdir(folder)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)


def _remove_folders_of_the_dead() -> None:
    for folder in Path(FORKS).glob("[0-9]*"):
        try:
            os.kill(int(folder.name), 0)
        except (OSError, ValueError):
            shutil.rmtree(folder, ignore_errors=True)


def _reseed() -> None:
    """Generators that were made while loading would repeat the same numbers in every fork."""
    numpy = sys.modules.get("numpy.random")
    for value in vars(sys.modules["user_code"]).values():
        if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.RandomState)):
            value.seed()
        elif numpy and isinstance(value, numpy.Generator):
            value.bit_generator.state = type(value.bit_generator)().state
    if numpy:
        numpy.seed()


def describe_error(error: BaseException) -> str:
    """The exception, then the lines of the user's code that led to it."""
    text = "it ran out of memory" if isinstance(error, MemoryError) else str(error)
    if len(text) > MAX_ERROR_CHARS:  # Marked as by `redaction.shortened`, which a sandbox cannot import.
        text = f"{text[:MAX_ERROR_CHARS]}\n[cut after {MAX_ERROR_CHARS} characters]"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == USER_FILE]
    places = (f"\n  line {frame.lineno}, in {frame.name}: {frame.line}" for frame in frames[-5:])
    return f"{type(error).__name__}: {text}{''.join(places)}"


def load_module(code: str, path: Path | None = None) -> ModuleType:
    module = sys.modules["user_code"] = ModuleType("user_code")
    if path:
        module.__file__ = str(path)
    linecache.cache[USER_FILE] = (len(code), None, code.splitlines(keepends=True), USER_FILE)
    exec(compile(code, USER_FILE, "exec", dont_inherit=True), module.__dict__)
    return module


def _die_on_hang_up(connection: socket.socket) -> None:
    """Our process ids mean nothing outside an isolated sandbox, so a supervisor inside does the killing."""
    alive, _held_until_we_exit = os.pipe()
    if os.fork() == 0:
        try:
            os.close(_held_until_we_exit)
            hang_ups = select.poll()
            for descriptor in (alive, connection.fileno()):
                hang_ups.register(descriptor, 0)
            hang_ups.poll()
        finally:
            os.killpg(0, signal.SIGKILL)
    os.close(alive)


def _die_with_parent() -> None:
    with contextlib.suppress(AttributeError):  # Only Linux has it.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main()
