import shutil
import subprocess
import sys

import pytest

from rollouts.engines.vllm.install import VLLM_VERSION
from tests.docker.files import DOCKER, ROOT, arguments_of, copies, stages

COPPICE_IMAGES = ["web", "cpu-worker", "gpu-worker"]


def test_the_context_holds_exactly_what_is_copied():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    copied = {source for stage in stages() for source, _ in copies(stage)}
    assert rules[0] == "*"
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert [source for source in copied if not (ROOT / source).exists()] == []
    assert not any((DOCKER / ".env").is_relative_to(ROOT / source) for source in copied)


@pytest.mark.parametrize("image", [*COPPICE_IMAGES, "proxy"])
def test_no_image_runs_as_root(image):
    assert arguments_of(image, "USER") == ["10001:10001"]


@pytest.mark.parametrize("image", COPPICE_IMAGES)
def test_the_same_user_owns_the_home_in_every_image(image):
    commands = " ".join(arguments_of(image, "RUN"))
    assert "useradd --uid 10001" in commands
    assert "install -d -o coppice -g coppice -m 700 /data " in commands


def test_the_gpu_worker_has_the_vllm_that_coppice_installs():
    assert any(line.endswith(f" vllm=={VLLM_VERSION}") for line in arguments_of("gpu-worker", "RUN"))


def test_the_workers_have_the_extras_and_the_gpu_worker_a_compiler(tmp_path):
    [commands] = arguments_of("wheel", "RUN")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    listing = commands.split("&& ")[-1].replace("python", sys.executable, 1)
    subprocess.run(["sh", "-c", listing], cwd=tmp_path, check=True, timeout=60)
    listed = (tmp_path / "worker-requirements.txt").read_text().split()
    assert [line.partition(">")[0] for line in listed] == ["bitsandbytes", "tensorboardX", "wandb"]
    for image in ("cpu-worker", "gpu-worker"):
        assert "/source/worker-requirements.txt" in " ".join(arguments_of(image, "COPY"))
        assert "-r /opt/worker-requirements.txt" in " ".join(arguments_of(image, "RUN"))
    assert {"build-essential", "python3-dev"} <= set(" ".join(arguments_of("gpu-worker", "RUN")).split())


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("npx"), reason="The linter needs Node.js.")
def test_the_linter_finds_nothing(tmp_path):
    def lint(file):
        command = ["npx", "--yes", "dockerfile-utils@0.16.3", "lint", file]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    result = lint(DOCKER / "Dockerfile")
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr
    (tmp_path / "broken").write_text((DOCKER / "Dockerfile").read_text().replace("--from=", "--form="))
    assert "Unknown flag: form" in lint(tmp_path / "broken").stdout
