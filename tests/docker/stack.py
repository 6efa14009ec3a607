"""The Compose file's services as local processes. Only host names, ports and the home's path are replaced."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sysconfig
from contextlib import ExitStack
from urllib.parse import urlsplit

from tests.docker.files import DOCKER, ROOT, arguments_of, compose_services, copies, documented_command
from tests.support.installing import install
from tests.support.waiting import wait_until
from webapp.local.account import Account
from webapp.local.conda import conda_programs
from webapp.local.postgres import running_postgres
from webapp.local.programs import CONDA_VALKEY, postgres_programs
from webapp.local.services import discard_data

ADVICE = "skip the tests marked full"


def install_wheel(folder):
    """Runs the Dockerfile's wheel stage. Gives the `bin` of an environment that borrows our dependencies."""
    source, environment = folder / "source", folder / "environment"
    source.mkdir()
    for name, destination in copies("wheel"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / destination)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    for command in arguments_of("wheel", "RUN"):
        subprocess.run(command, shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True)
    assert "\ndjango>=" in (source / "requirements.txt").read_text()

    install(next(source.glob("dist/*.whl")), environment)
    return environment / "bin"


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class Stack(ExitStack):
    """New volumes and a running Postgres, in place of its image. The other services start on demand."""

    def __init__(self, folder, programs, secrets):
        super().__init__()
        self.folder, self._processes = folder, {}
        self.ports = dict(zip(["6379", "8000", "80", "443"], free_ports(4), strict=True))
        self.url = f"https://coppice.localhost:{self.ports['443']}"
        (folder / "home").mkdir(parents=True)
        variables = {"COMPOSE_PROFILES": "gpu,cpu,tls", "COPPICE_PUBLIC_URL": self.url}
        self._services = compose_services(folder, secrets | variables)
        self._path = [
            programs,
            conda_programs("valkey-server", CONDA_VALKEY, ADVICE),
            conda_programs("caddy", 2, ADVICE),
            postgres_programs(Account.unprivileged(folder / "database"), None),
            os.environ["PATH"],
        ]

    def __enter__(self):
        database = self.folder / "database"
        (database / "secrets").mkdir(parents=True)
        password = self._services["postgres"]["environment"]["POSTGRES_PASSWORD"]
        (database / "secrets" / "postgres").write_text(password)
        self.callback(discard_data, database)
        self.ports["5432"] = urlsplit(self.enter_context(running_postgres(database, None))).port
        return self

    def _local(self, text):
        text = re.sub(r"\b(postgres|valkey|web):(?=\d)", "127.0.0.1:", text)
        text = re.sub(r"(?:^|(?<=:))(5432|6379|8000)\b", lambda port: str(self.ports[port[0]]), text)
        return re.sub(r"(?<!\S)/data\b", str(self.folder / "home"), text)

    def _options(self, name):
        service = self._services[name]
        variables = {key: value for key, value in service["environment"].items() if value is not None}
        for line in arguments_of(service["build"]["target"], "ENV") if "build" in service else []:
            variables = dict(pair.split("=", 1) for pair in shlex.split(line)) | variables
        if name == "postgres":  # In the container, clients come in by the trusted Unix socket.
            variables |= {
                "PGHOST": "127.0.0.1",
                "PGPORT": "5432",
                "PGPASSWORD": variables["POSTGRES_PASSWORD"],
            }
        variables = {key: self._local(value) for key, value in variables.items()}
        variables |= {"PATH": os.pathsep.join(map(str, self._path)), "HOME": str(self.folder)}
        variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        variables["FORWARDED_ALLOW_IPS"] = (
            ""  # uvicorn trusts a proxy on loopback, where a container's is not.
        )
        return {"env": variables, "cwd": self.folder}

    def run(self, name, *command):
        return subprocess.run(command, capture_output=True, text=True, timeout=90, **self._options(name))

    def run_documented(self, start):
        name, command = documented_command(start)
        result = self.run(name, "sh", "-c", self._local(command))
        assert result.returncode == 0, result.stderr

    def check(self, name):
        return self.run(name, *map(self._local, self._services[name]["healthcheck"]["test"][1:]))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start(self, name, *extra):
        self._spawn(name, [*map(self._local, self._services[name]["command"]), *extra])
        self._wait(name, lambda: self.check(name).returncode == 0)

    def start_valkey(self):
        self.start("valkey", "--bind", "127.0.0.1", "--port", str(self.ports["6379"]))

    def start_proxy(self):
        """Gives the root certificate. For a name under `localhost`, Caddy is its own authority."""
        ports = f"{{\ndefault_bind 127.0.0.1\nhttp_port {self.ports['80']}\nhttps_port {self.ports['443']}\n"
        text = self._local((DOCKER / "Caddyfile").read_text())
        (self.folder / "Caddyfile").write_text(text.replace("{\n", ports, 1))
        self._spawn("proxy", ["caddy", "run", "--config", "Caddyfile"])
        self._wait("proxy", lambda: "certificate obtained successfully" in self.log("proxy"))
        return next(self.folder.glob("**/caddy/pki/authorities/local/root.crt"))

    def _spawn(self, name, command):
        with (self.folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options(name)
            )
        self.callback(self.stop, name)

    def _wait(self, name, condition):
        def ready():
            assert self._processes[name].poll() is None, self.log(name)
            return condition()

        wait_until(ready, 120, lambda: self.log(name))

    def send_signal(self, name, number):
        self._processes[name].send_signal(number)

    def stop(self, name):
        """The exit code after SIGTERM, which is how Docker stops a container."""
        process = self._processes[name]
        process.terminate()
        try:
            return process.wait(90)
        finally:
            process.kill()
