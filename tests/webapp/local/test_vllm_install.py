"""A real venv and pip, with a folder in place of the index and an empty wheel in place of vLLM's."""

import subprocess
import zipfile

import pytest

from rollouts import CoppiceError
from rollouts.engines.vllm.install import VLLM_VERSION, vllm_environment, vllm_python
from webapp.local.vllm_install import install_vllm


@pytest.mark.full
def test_a_failed_install_leaves_nothing_and_a_good_one_is_found(tmp_path, monkeypatch):
    monkeypatch.delenv("COPPICE_VLLM_PYTHON", raising=False)
    for name, value in {"XDG_CACHE_HOME": tmp_path, "PIP_FIND_LINKS": tmp_path, "PIP_NO_INDEX": 1}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(CoppiceError, match="vLLM was not installed: pip ended with status 1"):
        install_vllm()
    assert not vllm_environment().exists()

    name = f"vllm-{VLLM_VERSION}"
    with zipfile.ZipFile(path := tmp_path / f"{name}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("vllm.py", "")
        wheel.writestr(
            f"{name}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_VERSION}"
        )
        wheel.writestr(
            f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        wheel.writestr(f"{name}.dist-info/RECORD", "")
    install_vllm()
    path.unlink()
    install_vllm()
    assert vllm_python().is_relative_to(tmp_path)
    assert subprocess.call([vllm_python(), "-c", "import vllm"], timeout=60) == 0
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", str(tmp_path / "named"))
    assert vllm_python() == tmp_path / "named"


def test_what_an_earlier_release_installed_is_found_until_there_is_a_newer(tmp_path, monkeypatch):
    monkeypatch.delenv("COPPICE_VLLM_PYTHON", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for folder in (tmp_path / "coppice" / "vllm-0.32.0", vllm_environment()):
        folder.mkdir(parents=True)
        (folder / ".complete").touch()
        assert vllm_python() == folder / "bin" / "python"
