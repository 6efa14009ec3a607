import re
import subprocess

import pytest

from tests.docker.files import (
    EXAMPLE,
    GENERATE,
    PAGE,
    SECRETS,
    arguments_of,
    compose_config,
    compose_services,
    generate_secrets,
)
from webapp.execution.supervisor import GRACE_SECONDS

VARIABLES = {name: f"given{number}" for number, name in enumerate(SECRETS)}
EVERYTHING = VARIABLES | {"COMPOSE_PROFILES": "gpu,cpu,tls"}
WORKERS = ["gpu-worker", "cpu-worker"]


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    return compose_services(tmp_path_factory.mktemp("compose"), EVERYTHING)


def test_secrets_are_generated_privately_and_only_once(tmp_path):
    assert not re.search(r"^\w+=.", EXAMPLE, re.M)
    assert GENERATE in PAGE
    secrets = generate_secrets(tmp_path)
    assert list(secrets) == SECRETS
    assert len({value for value in secrets.values() if re.fullmatch("[0-9a-f]{64}", value)}) == 4
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    with pytest.raises(subprocess.CalledProcessError):
        generate_secrets(tmp_path)
    assert secrets["COPPICE_ENCRYPTION_KEY"] in (tmp_path / ".env").read_text()


@pytest.mark.full
@pytest.mark.parametrize("secret", SECRETS)
def test_a_missing_or_empty_secret_is_refused(tmp_path, secret):
    others = {name: value for name, value in VARIABLES.items() if name != secret}
    for variables in (others, others | {secret: ""}):
        result = compose_config(tmp_path, variables)
        assert result.returncode != 0
        assert f"required variable {secret} is missing" in result.stderr


@pytest.mark.full
def test_no_secret_is_written_in_the_file(composed):
    for service in composed.values():
        for name, value in service["environment"].items():
            if value and re.search("PASSWORD|KEY|TOKEN|AUTH|(DATABASE|REDIS)_URL", name):
                assert "given" in value, name


@pytest.mark.full
def test_every_service_is_unprivileged_and_checked(composed):
    assert set(composed) == {"postgres", "valkey", "web", "proxy", *WORKERS}
    for name, service in composed.items():
        user = service.get("user") or arguments_of(service["build"]["target"], "USER")[-1]
        assert user.partition(":")[0] not in ("root", "0"), name
        assert service["init"] and service["cap_drop"] == ["ALL"], name
        assert service["security_opt"] == ["no-new-privileges:true"], name
        assert service["healthcheck"]["test"][0] == "CMD", name


@pytest.mark.full
def test_only_the_web_port_is_published_and_on_loopback(tmp_path):
    found = compose_services(tmp_path, VARIABLES | {"COMPOSE_PROFILES": "gpu,cpu", "COPPICE_PORT": 9000})
    published = [
        (name, port.get("host_ip"), port["published"])
        for name, service in found.items()
        for port in service.get("ports", [])
    ]
    assert published == [("web", "127.0.0.1", "9000")]
    assert found["web"]["environment"]["COPPICE_PUBLIC_URL"] == "http://127.0.0.1:9000"


@pytest.mark.full
@pytest.mark.parametrize("name", ["web", *WORKERS])
def test_the_home_is_one_volume(composed, name):
    home = re.search(r"COPPICE_HOME=(\S+)", " ".join(arguments_of(name, "ENV")))[1]
    assert {volume["target"]: volume["source"] for volume in composed[name]["volumes"]}[home] == "home"


@pytest.mark.full
@pytest.mark.parametrize("name", WORKERS)
def test_a_worker_has_time_for_its_checkpoints(composed, name):
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", composed[name]["stop_grace_period"]).groups()
    assert int(minutes) * 60 + int(seconds) > GRACE_SECONDS


@pytest.mark.full
def test_the_sandbox_file_loosens_only_the_workers(tmp_path):
    for name, service in compose_services(tmp_path, EVERYTHING, "compose.sandbox.yaml").items():
        assert ("seccomp=unconfined" in service["security_opt"]) == (name in WORKERS)
        assert "no-new-privileges:true" in service["security_opt"]
