import asyncio
import json
import os
import socket
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from rollouts import CoppiceError, InfrastructureError
from rollouts.sandbox.config import SandboxSettings
from rollouts.sandbox.isolation import open_sandbox
from rollouts.sandbox.workspace import GATEWAY_ORIGIN
from tests.support.scripted import play, python_reward


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Where workspaces are made. Every test must leave it empty."""
    (folder := tmp_path / "folders").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def without_bubblewrap(monkeypatch):
    monkeypatch.setattr("rollouts.sandbox.isolation.shutil.which", lambda _: None)
    monkeypatch.delenv("COPPICE_ALLOW_UNSANDBOXED", raising=False)


@pytest.fixture(params=["isolated", "not isolated"])
def either_way(request, monkeypatch):
    if request.param == "not isolated":
        request.getfixturevalue("without_bubblewrap")
        monkeypatch.setenv("COPPICE_ALLOW_UNSANDBOXED", "1")


async def opened(notices=None, **settings):
    async def notify(notice):
        if notices is not None:
            notices.append(notice)

    return await open_sandbox(SandboxSettings(**settings), notify)


async def run(code, timeout=20, **settings):
    async with (await opened(**settings)).workspace({"main.py": code}) as workspace:
        return await workspace.run(["python", "main.py"], timeout=timeout)


def marked(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]


def daemon(mark):
    """Code that leaves a process behind, in a session of its own and with our output open."""
    sleeper = ["python", "-c", "import time; time.sleep(60)", mark]
    return f"import os, subprocess\nif os.fork() == 0:\n    subprocess.Popen({sleeper}, start_new_session=True)\n    os._exit(0)\nos.wait()\n"  # noqa: E501


async def test_a_command_gets_a_fresh_folder_and_none_of_our_variables(either_way, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "ours")
    result = await run(
        "import os, sys, pydantic\nprint(os.listdir(), 'DATABASE_URL' in os.environ, os.listdir(os.environ['HOME']))\n"
        "open('made', 'w'); sys.exit('bye')"
    )
    assert (result.exit_code, result.stdout, result.stderr) == (1, "['main.py'] False []\n", "bye\n")


async def test_only_declared_mounts_are_seen_and_never_the_services_home(tmp_path, monkeypatch):
    shared, private = tmp_path / "shared", tmp_path / "private.txt"
    (shared / "home").mkdir(parents=True)
    paths = [shared / "data.txt", shared / "home" / "key", private, Path(__file__)]
    for path in paths[:3]:
        path.write_text("text")
        path.chmod(0o666)
    monkeypatch.setenv("COPPICE_HOME", str(shared / "home"))
    code = f"import os\nprint([os.path.exists(each) for each in {list(map(str, paths))}], os.getuid() == 0)\n"
    result = await run(f"{code}open('{paths[0]}', 'w')", mounts=[str(shared)])
    assert result.stdout == "[True, False, False, False] False\n" and "Read-only" in result.stderr


@pytest.mark.parametrize(
    ("mount", "problem"),
    [("{tmp}/absent", "does not exist"), ("/", "own folders"), ("{tmp}", "COPPICE_HOME")],
)
async def test_a_bad_mount_is_refused(mount, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path))
    with pytest.raises(CoppiceError, match=problem):
        await opened(mounts=[mount.format(tmp=tmp_path)])


async def test_an_interpreter_that_is_none_is_refused(tmp_path):
    with pytest.raises(CoppiceError, match="cannot be run on this worker"):
        await opened(python=str(tmp_path / "python"))


@pytest.mark.parametrize("network", [False, True])
async def test_the_workers_network_is_closed_unless_asked_for(network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = await run(
            f"import socket\nsocket.create_connection({server.getsockname()})", network=network
        )
    assert ("ConnectionRefusedError" in result.stderr, result.exit_code) == (not network, int(not network))


async def test_a_socket_is_reached_at_a_loopback_address(either_way):
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.close()

    code = (
        "import os, socket\nserver = socket.create_connection(('127.0.0.1', os.environ['URL'].split(':')[2]))\n"
        "server.sendall(b'a' * 300_000); server.shutdown(1); print(server.makefile().read().count('A'))"
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = Path(folder, "socket")
        async with await asyncio.start_unix_server(shout, path), (await opened()).workspace() as workspace:
            variables = {"URL": GATEWAY_ORIGIN}
            result = await workspace.run(
                ["python", "-c", code], timeout=20, variables=variables, gateway=path
            )
    assert result.stdout == "300000\n"


async def test_output_can_be_opened_by_name():
    assert (await run("print('note', file=open('/dev/stderr', 'w'), flush=True)")).stderr == "note\n"


async def test_a_deadline_keeps_the_output_so_far():
    result = await run("print('begun')\nimport time; time.sleep(60)", timeout=1.5)
    assert (result.timed_out, result.exit_code, result.stdout) == (True, None, "begun\n")


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("os.fork(); os.fork(); held = b'x' * 40_000_000", "memory"),
        ("[threading.Thread(target=time.sleep, args=[60]).start() for _ in range(30)]", "processes"),
        ("[os.write(1, b'x' * 2**20) for _ in range(70)]", "output"),
    ],
)
async def test_limits_hold_over_all_processes_together(either_way, code, limit):
    result = await run(f"import os, threading, time\n{code}\ntime.sleep(60)", memory_mb=100, max_processes=20)
    assert (result.limit, result.timed_out) == (limit, False) and len(result.stdout) <= 65536


async def test_a_file_cannot_outgrow_its_limit():
    result = await run("open('large', 'wb').write(bytes(3_000_000))", max_file_mb=1)
    assert "File too large" in result.stderr


async def test_a_daemon_ends_with_the_command(either_way):
    mark = uuid.uuid4().hex
    assert (await run(daemon(mark))).exit_code == 0
    assert not marked(mark)


async def test_cancelling_ends_everything_even_if_repeated(either_way):
    mark = uuid.uuid4().hex
    running = asyncio.create_task(run(daemon(mark) + "import time; time.sleep(60)"))
    async with asyncio.timeout(20):
        while not marked(mark):
            await asyncio.sleep(0.05)
    while running.cancel():
        await asyncio.sleep(0.001)
    assert running.cancelled() and not marked(mark)


async def test_locked_and_deep_folders_are_removed(folders):
    code = (
        "import os\nos.makedirs('a/b'); os.chmod('a', 0)\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')"
    )
    assert (await run(code)).exit_code == 0
    assert not list(folders.iterdir())


async def test_later_files_replace_links_and_never_follow_them(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("ours")
    links = (
        f"ln -s {outside} tests; ln -s {outside}/kept file; ln -s {outside}/new dangling; mkdir -p folder/in"
    )
    files = dict.fromkeys(["tests/kept", "file", "dangling", "folder"], "x")
    async with (await opened()).workspace() as workspace:
        assert (await workspace.run(["sh", "-ec", f"{links}; touch ~/a /tmp/b"], timeout=20)).exit_code == 0
        await workspace.write(files)
        result = await workspace.run(["sh", "-c", f"cat {' '.join(files)} ~/a /tmp/b"], timeout=20)
    assert result.stdout == "xxxx" and result.stderr.count("No such file") == 2
    assert {each.name: each.read_text() for each in outside.iterdir()} == {"kept": "ours"}


async def test_a_missing_program_is_a_fault_and_not_an_exit_code(either_way):
    async with (await opened()).workspace() as workspace:
        assert (await workspace.run(["sh", "-c", "exit 127"], timeout=20)).exit_code == 127
        with pytest.raises(InfrastructureError, match=r"'absent' cannot be started.*No such file"):
            await workspace.run(["absent"], timeout=20)


async def test_without_isolation_an_administrator_must_opt_in(without_bubblewrap, monkeypatch):
    with pytest.raises(CoppiceError, match=r"bwrap is not on PATH.*COPPICE_ALLOW_UNSANDBOXED=1"):
        await opened()
    monkeypatch.setenv("COPPICE_ALLOW_UNSANDBOXED", "1")
    await opened(notices := [])
    assert len(notices) == 1 and "without isolation" in notices[0]


async def test_a_bubblewrap_that_fails_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("COPPICE_ALLOW_UNSANDBOXED", raising=False)
    with pytest.raises(CoppiceError, match="bwrap: No permissions"):
        await opened()


async def test_tools_can_be_isolated_and_end_with_their_rollout(tmp_path):
    mark = uuid.uuid4().hex
    code = (
        "import os, subprocess\ndef look(path: str):\n"
        f"    subprocess.Popen(['python', '-c', 'import time; time.sleep(60)', '{mark}'])\n"
        "    return os.path.exists(path)"
    )
    # Rewards run while the provider is still open, so this sees what outlives the rollout alone.
    survivors = (
        "import psutil, time\ndef reward():\n    time.sleep(0.5)\n"
        f"    return sum('{mark}' in (each.info['cmdline'] or ()) for each in psutil.process_iter(['cmdline']))"
    )
    call = json.dumps({"name": "look", "arguments": {"path": __file__}})
    (rollout,) = await play(
        [f"<tool_call>{call}</tool_call>", "done"],
        size=1,
        provider={"kind": "tools", "code": code, "isolation": {}},
        rewards=[python_reward(survivors)],
    )
    assert (rollout.messages[-2]["content"], rollout.reward) == ("false", 0)


async def test_a_command_that_is_told_to_stop_is_no_breakdown(either_way):
    async with (await opened()).workspace() as workspace, workspace.serve(["sleep", "60"], {}, []) as running:
        running.stop()
        result = await running.result(timeout=20)
    assert (result.exit_code, result.limit, result.ending) == (None, None, "was stopped")
