import uuid

import pytest

from rollouts.engines.vllm import engine, supervisor
from rollouts.engines.weights import Weights


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(engine, "RETRY_SECONDS", 0.05)


@pytest.fixture
def publish(tmp_path):
    """Weights for the mock. Its logprobs under version n are -(n + 1), and so -1 under the base model."""

    def weights(version, *, is_adapter=False):
        folder = tmp_path / uuid.uuid4().hex
        folder.mkdir()
        (folder / "model.safetensors").write_text(str(version + 1))
        checksum = None if is_adapter else version + 1
        return Weights(version, folder.name, folder, is_adapter, [-1.0 - version] * 64, checksum)

    return weights
