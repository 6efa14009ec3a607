"""Coppice as it is shipped: built, installed outside the checkout, and started."""

import os
import re
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support import instance as support
from tests.support.installing import UV, install

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
PACKAGES = ("coppice/", "rollouts/", "trainer/", "webapp/")


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True, timeout=120)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What a build reads, less what git ignores. The checkout need not be a repository."""
    empty = tmp_path_factory.mktemp("git")
    git(empty, "init", "--bare")
    wanted = [*PACKAGES, "client/", "templates/", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]
    listing = ["ls-files", "--others", "--exclude-standard", "--", *wanted]
    return set(git(ROOT, f"--git-dir={empty}", f"--work-tree={ROOT}", *listing).splitlines())


@pytest.fixture(scope="module")
def shipped(sources):
    templates = {f"webapp/{name}" for name in sources if name.startswith("templates/")}
    client = {name.removeprefix("client/") for name in sources if name.startswith("client/coppice/")}
    return templates | client | {name for name in sources if name.startswith(PACKAGES)}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder with the source archive, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*UV, "build", "--out-dir", folder, ROOT], check=True, timeout=600)
    return folder


def test_the_archives_hold_the_project_and_nothing_else(built, sources, shipped):
    with tarfile.open(next(built.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= sources
    assert not [name for name in names if re.search(r"^\.venv|_cache/|__pycache__|(^|/)\.env$", name)]
    with zipfile.ZipFile(next(built.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == shipped


def test_a_git_url_installs_the_same_files(sources, shipped, tmp_path):
    repository = tmp_path / "repository"
    for name in sources:
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        git(repository, *command)

    packages = install(f"git+{repository.as_uri()}", tmp_path / "environment")

    installed = {str(path.relative_to(packages)) for path in packages.rglob("*") if path.is_file()}
    assert {name for name in installed if name.startswith(PACKAGES)} == shipped
    assert os.access(tmp_path / "environment" / "bin" / "coppice", os.X_OK)

    alone = install(f"git+{repository.as_uri()}#subdirectory=client", tmp_path / "client")
    installed = {str(path.relative_to(alone)) for path in alone.glob("*/*") if ".dist-info" not in str(path)}
    assert installed == {name for name in shipped if name.startswith("coppice/")}


def test_the_installed_wheel_trains_the_demo_and_serves_its_page(built, tmp_path, monkeypatch):
    environment = tmp_path / "environment"
    packages = install(next(built.glob("*.whl")), environment)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(support, "COPPICE", [environment / "bin" / "coppice"])
    asked = [environment / "bin" / "python", "-c", "import webapp; print(webapp.__file__)"]
    assert subprocess.check_output(asked, text=True, timeout=60).startswith(str(packages))

    instance = support.Instance(tmp_path / "home")
    try:
        instance.start("--demo")
        (demo,) = instance.results("runs/")
        with httpx.Client(
            base_url=instance.url, follow_redirects=True, trust_env=False, timeout=60
        ) as browser:
            page = browser.get(instance.sign_in_url)
            assert demo["name"] in page.text
            assets = re.findall(r'"(/static/[^"]+)"', page.text)
            assert {Path(asset).suffix for asset in assets} >= {".css", ".js"}
            for path in [*assets, "/admin/", "/static/admin/css/base.css", "/api/v1/docs/"]:
                assert browser.get(path).status_code == 200, path

        instance.wait_for(demo["id"], step=1, seconds=900)
        assert instance.results(f"runs/{demo['id']}/metrics/")[0]["grad_norm"] > 0
        instance.post(f"runs/{demo['id']}/stop/")  # A pause would also write the optimizer's state.
        instance.wait_for(demo["id"], "stopped", seconds=300)
    finally:
        instance.discard()
