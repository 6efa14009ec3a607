"""The training loop in this process, with no database, broker or web server."""

import tempfile
from pathlib import Path
from typing import Any

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from rollouts.types import Row
from trainer.config import RunConfig
from trainer.jobs.training import TrainingJob, open_training
from trainer.store.memory import MemoryStore

# No two replies score alike, so no group is flat and every step costs its whole work.
NEVER_FLAT = {
    "rewards": [{"kind": "python", "code": "import random\n\ndef reward():\n    return random.random()\n"}]
}
SUMS = [{"prompt": f"Explain step by step how to multiply {n} by {n + 17}."} for n in range(11, 523)]


async def train(
    settings: dict[str, Any], environment: dict[str, Any] = NEVER_FLAT, rows: list[Row] = SUMS
) -> list[dict[str, Any]]:
    """The metrics of each step but the first, which includes the warm-up."""
    spec, store = parse(EnvironmentSpec, environment), MemoryStore()
    sources = [Source("tasks", spec, Tasks("tasks", rows, spec))]
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as name:
        folder = Path(name)
        job = TrainingJob(
            parse(RunConfig, settings), sources, lambda step: folder / str(step), folder / "weights"
        )
        async with open_training(job, store) as training:
            await training.run()
    return [step.metrics for step in store.steps[1:]]
