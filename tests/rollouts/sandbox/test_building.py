"""Real uv, with packages from a folder that pip's settings name."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from rollouts.errors import CoppiceError
from rollouts.sandbox.archives import read_archive
from rollouts.sandbox.building import built_python
from rollouts.sandbox.codebase import Codebase
from rollouts.sandbox.package_index import uv_settings
from rollouts.sandbox.requirements import requirements_of
from tests.support.archives import local_index, wheel, write_tree, zipped

PYPROJECT = '[project]\nname = "shop"\ndynamic = ["version"]\ndependencies = ["tally<2"]\n'


@pytest.fixture(autouse=True)
def _index(tmp_path, monkeypatch):
    local_index(tmp_path, monkeypatch)


def wanted(files, private=None):
    return requirements_of(Codebase(read_archive(zipped(files)), private or {}, is_project=True))


def version_in(python):
    return subprocess.check_output(
        [python, "-I", "-c", "import tally; print(tally.VERSION)"], text=True
    ).strip()


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ({"requirements.txt": "tally==1.0\r\n".encode("utf-16")}, "1.0"),
        ({"shop/pyproject.toml": PYPROJECT}, "1.0"),
        ({"requirements.txt": "-r more/base.txt", "more/base.txt": "tally"}, "2.0"),
        (
            {"requirements.txt": "./tally-3.0-py3-none-any.whl", **wheel("tally", "3.0", "VERSION = 3.0")},
            "3.0",
        ),
    ],
)
def test_it_installs_what_the_files_ask_for(tmp_path, files, version):
    assert version_in(built_python(wanted(files), tmp_path / "cache/1", {}, print)) == version


def test_jobs_at_once_build_once_and_only_other_requirements_build_again(tmp_path):
    first, cache, phases = wanted({"requirements.txt": "tally", "a.py": "1"}), tmp_path / "cache/1", []
    write_tree(cache, {f"{first.key()}.partial/python/bin/python": "left by a job that was killed"})
    with ThreadPoolExecutor() as pool:
        (python,) = set(pool.map(lambda _: built_python(first, cache, {}, phases.append), range(2)))
    assert version_in(python) == "2.0" and not list(cache.glob("*.partial"))
    assert sum("waiting for another job" in each for each in phases) == 1
    assert built_python(wanted({"requirements.txt": "tally", "a.py": "2"}), cache, {}, pytest.fail) == python
    assert wanted({"requirements.txt": "tally<2"}).key() != first.key()
    assert len({wanted({"requirements.txt": "-e .", "a.py": text}).key() for text in "12"}) == 2


def test_a_failure_has_uvs_words_and_leaves_no_interpreter(tmp_path):
    with pytest.raises(CoppiceError, match=r"(?s)uv said:.*No solution found.*tally==9"):
        built_python(wanted({"requirements.txt": "tally==9"}), tmp_path / "cache/1", {}, print)
    assert not [each for each in (tmp_path / "cache/1").iterdir() if each.is_dir()]


def test_a_wait_has_its_deadline(tmp_path):
    requirements = wanted({"requirements.txt": "tally"})
    with FileLock(tmp_path / f"{requirements.key()}.lock"), pytest.raises(CoppiceError, match="another job"):
        built_python(requirements, tmp_path, {}, print, seconds=0.1)


def test_what_asks_for_no_interpreter_and_what_may_not():
    assert wanted({"pyproject.toml": "[tool.ruff]\nline-length = 100"}) is None
    assert requirements_of(Codebase({"requirements.txt": "tally"})) is None  # As earlier releases stored it.
    assert wanted({"pyproject.toml": PYPROJECT + 'requires-python = ">=3.99"'}).python == ">=3.10,>=3.99"
    assert set(wanted({"a": ""}, {"requirements.txt": "tally", "check.py": ""}).files) == {
        "verifier/requirements.txt"
    }
    with pytest.raises(CoppiceError, match="the agent shares the interpreter"):
        wanted({"a": ""}, {"requirements.txt": "."})
    with pytest.raises(CoppiceError, match=r"pyproject\.toml cannot be read.*line 1"):
        wanted({"pyproject.toml": "[project\n"})


def test_uvs_own_index_outranks_pips_and_a_build_gets_none_of_our_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", index := (tmp_path / "pip").as_uri())
    monkeypatch.setenv("DATABASE_URL", "postgres://secret")
    variables, options = uv_settings()
    assert (variables["UV_INDEX_URL"], options) == (index, ["--no-index"]) and "DATABASE_URL" not in variables
    write_tree(tmp_path, {"config/uv/uv.toml": f'[[index]]\nurl = "{(tmp_path / "uv").as_uri()}"'})
    variables, options = uv_settings()
    assert "UV_INDEX_URL" not in variables and not options and variables["PATH"] == os.environ["PATH"]
