import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis

from rollouts.errors import CoppiceError
from webapp.local import broker, postgres, server
from webapp.local.account import Account
from webapp.local.conda import conda_programs
from webapp.local.programs import broker_program
from webapp.local.services import Services, discard_data, recorded_services, running_services

IS_ROOT = os.geteuid() == 0
root_only = pytest.mark.skipif(not IS_ROOT, reason="only root hands Postgres to another user")

# Nothing connects to these: a configured URL is passed on as it is.
OUTSIDE_DATABASE = "postgresql://database.invalid/coppice"
OUTSIDE_BROKER = "redis://broker.invalid/0"

OWNER = """
import dataclasses, json, os, pathlib, sys
from webapp.local import broker, postgres, services

if len(sys.argv) > 2:
    import encodings.idna  # The interpreter's own files may be closed to the other user.
    os.setgroups([]), os.setgid(int(sys.argv[3])), os.setuid(int(sys.argv[2]))
with services.running_services(pathlib.Path(sys.argv[1])) as started:
    print(json.dumps(dataclasses.asdict(started)), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def unconfigured(monkeypatch):
    monkeypatch.delenv("DATABASE_URL", raising=False)
    monkeypatch.delenv("REDIS_URL", raising=False)


@pytest.fixture
def home(tmp_path):
    yield tmp_path / "home"
    discard_data(tmp_path / "home")


@pytest.fixture(scope="module")
def used_home(tmp_path_factory):
    """A home with an awkward path, whose database holds one row."""
    home = tmp_path_factory.mktemp("used") / 'it\'s a "home" $é' / ("long" * 50) / ("path" * 50)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DATABASE_URL", raising=False)
        patch.setenv("REDIS_URL", OUTSIDE_BROKER)
        with running_services(home) as services:
            query(services, "CREATE TABLE kept AS SELECT 'é' AS text")
    yield home
    discard_data(home)


@pytest.fixture
def start_owner():
    owners = []

    def start(home, *ids, **options):
        command = [sys.executable, "-c", OWNER, home, *map(str, ids)]
        owners.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options))
        return owners[-1], Services(**json.loads(owners[-1].stdout.readline()))

    yield start
    for owner in owners:
        owner.communicate(timeout=60)


def query(services, sql):
    with psycopg.connect(services.database_url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def ping(services):
    with redis.from_url(services.redis_url) as client:
        return client.ping()


def servers(home):
    pid_files = (postgres.postgres_server(home).pid_file, broker.broker_server(home).pid_file)
    return [psutil.Process(int(path.read_text().split()[0])) for path in pid_files]


def alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_servers_are_private_and_stop_on_leaving(used_home):
    with running_services(used_home) as services:
        assert query(services, "SELECT text FROM kept") == "é"
        assert query(services, "SHOW server_encoding") == "UTF8"
        assert query(services, "SELECT rolcreatedb AND NOT rolsuper FROM pg_roles WHERE rolname = user")
        assert query(services, "SHOW listen_addresses") == "127.0.0.1"
        with redis.from_url(services.redis_url, decode_responses=True) as client:
            expected = {"bind": "127.0.0.1", "save": "", "appendonly": "no"}
            assert {name: client.config_get(name)[name] for name in expected} == expected
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(services.database_url, password="wrong")
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", urlsplit(services.redis_url).port, retry=None).ping()
        started = servers(used_home)
        for process, url in zip(started, (services.database_url, services.redis_url), strict=True):
            assert urlsplit(url).password not in " ".join(process.cmdline())
            assert os.getsid(process.pid) == process.pid
        assert started[0].uids().effective != 0
    assert not any(map(alive, started))
    assert recorded_services(used_home) == services
    assert (used_home / "services.json").stat().st_mode & 0o077 == 0


def test_a_second_process_shares_the_servers_and_leaves_them_running(used_home, start_owner):
    owner, owned = start_owner(used_home)
    with running_services(used_home) as shared:
        assert shared == owned
    with pytest.raises(CoppiceError, match="is running"):
        discard_data(used_home)
    assert ping(owned) and query(owned, "SELECT text FROM kept") == "é"
    started = servers(used_home)
    owner.communicate(timeout=60)
    assert not any(map(alive, started))


@pytest.mark.parametrize("servers_too", [False, True])
def test_a_start_after_a_kill_finds_the_data(used_home, start_owner, servers_too):
    owner, before = start_owner(used_home)
    left_over = servers(used_home)
    for process in [owner, *(left_over if servers_too else [])]:
        process.kill()
    owner.wait()
    with running_services(used_home) as after:
        assert not any(map(alive, left_over))
        assert ping(after) and query(after, "SELECT text FROM kept") == "é"
        assert servers_too or after == before


def test_a_reused_pid_is_left_alone(used_home, tmp_path):
    (used_home / "broker").mkdir(exist_ok=True)
    (tmp_path / "postgres").symlink_to(sys.executable)
    with subprocess.Popen([tmp_path / "postgres", "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        for ours in (postgres.postgres_server(used_home), broker.broker_server(used_home)):
            ours.pid_file.write_text(f"{stranger.pid}\n")
        with running_services(used_home) as services:
            assert ping(services)
        assert stranger.poll() is None
        stranger.communicate(b"\n")


def test_a_port_taken_at_the_last_moment_is_given_up(used_home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, pick = taken.getsockname()[1], server.free_port
        offers = [None, port, None, port]
        monkeypatch.setattr(server, "free_port", lambda preferred: offers.pop() or pick())
        with running_services(used_home) as services:
            assert ping(services) and query(services, "SELECT 1") == 1
    assert not offers


def test_homes_coexist_and_a_recreated_home_starts_empty(used_home, home):
    with running_services(used_home), running_services(home) as services:
        query(services, "CREATE TABLE kept ()")
    old_data = (home / "postgres").resolve()
    shutil.rmtree(home)
    try:
        with running_services(home) as services:
            assert query(services, "SELECT to_regclass('kept')") is None
    finally:
        shutil.rmtree(old_data, ignore_errors=True)


def test_configured_services_are_not_started(home, monkeypatch):
    assert recorded_services(home) is None
    monkeypatch.setenv("DATABASE_URL", OUTSIDE_DATABASE)
    assert recorded_services(home) == Services(OUTSIDE_DATABASE, "")
    with running_services(home) as services:
        assert services.database_url == OUTSIDE_DATABASE and ping(services)
    assert not (home / "postgres").exists()
    monkeypatch.delenv("DATABASE_URL")
    monkeypatch.setenv("REDIS_URL", OUTSIDE_BROKER)
    assert recorded_services(home) == Services(OUTSIDE_DATABASE, OUTSIDE_BROKER)


def test_reading_the_record_imports_nothing_heavy():
    code = "import sys, webapp.local.services; print({'rattler', 'psycopg', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_failed_start_quotes_the_log_and_stops_the_rest(used_home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(broker, "CONFIG", "no-such-setting yes\n")
        with pytest.raises(CoppiceError, match=r"(?s)broker\.log.*no-such-setting"):
            running_services(used_home).__enter__()
    assert not postgres.postgres_server(used_home).pid_file.exists()
    monkeypatch.setattr(postgres, "SETTINGS", ["no_such_setting=1"])
    with pytest.raises(CoppiceError, match=r"(?s)postgres\.log.*no_such_setting"):
        running_services(used_home).__enter__()


def test_a_server_that_never_answers_is_stopped_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "START_SECONDS", 0.3)
    silent = server.LocalServer("Silent", tmp_path, tmp_path / "pid", (), ())
    launch = server.ServerCommand(["/bin/sh", "-c", "echo $$; exec sleep 60"])
    log = tmp_path / "silent.log"
    with pytest.raises(CoppiceError, match="did not answer"):
        silent.running(lambda port: launch, lambda port: False, Account.current(), log, None).__enter__()
    assert not psutil.pid_exists(int(log.read_text()))


def test_a_lost_password_is_named(used_home, monkeypatch):
    monkeypatch.setattr(postgres, "stored_secret", lambda home, name: "another")
    with pytest.raises(CoppiceError, match="refuses the password"):
        running_services(used_home).__enter__()


def test_a_path_too_long_for_postgres_is_named(used_home, monkeypatch):
    monkeypatch.setattr(postgres, "MAX_PATH_BYTES", 10)
    with pytest.raises(CoppiceError, match="Shorten COPPICE_HOME"):
        running_services(used_home).__enter__()


def test_data_is_only_opened_by_the_version_that_made_it(home, monkeypatch):
    (home / "postgres" / "data").mkdir(parents=True)
    (home / "postgres" / "data" / "PG_VERSION").write_text("99\n")

    def download(package, major, alternative):
        raise CoppiceError(f"asked for {package} {major}")

    monkeypatch.setattr("webapp.local.programs.conda_programs", download)
    with pytest.raises(CoppiceError, match="asked for postgresql 99"):
        running_services(home).__enter__()


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_CONDA_CHANNEL", (tmp_path / "no-channel").as_uri())
    monkeypatch.setenv("COPPICE_SYSTEM_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CoppiceError, match=r"(?s)no-channel.*Check the network connection, or install it"):
        conda_programs("valkey-server", 9, "install it")
    assert not list(tmp_path.rglob(".complete"))


def test_missing_linked_data_is_not_replaced_silently(home):
    home.mkdir()
    (home / "postgres").symlink_to(home / "gone")
    with pytest.raises(CoppiceError, match="which is gone"):
        running_services(home).__enter__()


@root_only
def test_a_copied_home_cannot_disturb_the_original(used_home, home):
    with running_services(used_home) as services:
        shutil.copytree(used_home, home, symlinks=True)
        with pytest.raises(CoppiceError, match="database of the instance in"):
            running_services(home).__enter__()
        discard_data(home)
        assert ping(services) and query(services, "SELECT text FROM kept") == "é"


@root_only
def test_data_leaves_the_home_only_once_that_is_closed(monkeypatch, capsys):
    monkeypatch.setenv("REDIS_URL", OUTSIDE_BROKER)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        home.chmod(0o755)
        with running_services(home) as services:
            query(services, "CREATE TABLE kept AS SELECT 1 AS n")
        assert not (home / "postgres").is_symlink()
        home.chmod(0o700)
        try:
            with running_services(home) as services:
                assert query(services, "SELECT n FROM kept") == 1
            moved = (home / "postgres").readlink()
            assert str(moved) in capsys.readouterr().err
            assert home.stat().st_mode & 0o777 == 0o700
        finally:
            discard_data(home)
        assert not moved.exists()


@root_only
@pytest.mark.full
def test_an_ordinary_user_needs_nothing_from_root(start_owner):
    nobody = pwd.getpwnam("nobody")
    environment = {**os.environ, "PATH": f"{broker_program().parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        home = Path(folder) / "my home"
        owner, services = start_owner(home, nobody.pw_uid, nobody.pw_gid, env=environment, cwd=folder)
        assert ping(services) and query(services, "SELECT 1") == 1
        assert {process.uids().effective for process in servers(home)} == {nobody.pw_uid}
        assert not (home / "postgres").is_symlink()
        owner.communicate(timeout=60)
        assert owner.returncode == 0
