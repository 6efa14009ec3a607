"""The service's training loop with no database, Celery or viewers: `python -m benchmarks.speed.bare_side JOB`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from trainer.config import RunConfig
from trainer.jobs.training import TrainingJob, open_training
from trainer.store.base import StepRecord
from trainer.store.memory import MemoryStore


class ReportingStore(MemoryStore):
    async def record_step(self, record: StepRecord) -> None:
        await super().record_step(record)
        print("STEP", json.dumps(record.metrics), flush=True)


async def train(work: dict[str, Any], folder: Path) -> None:
    spec = EnvironmentSpec.model_validate(work["environment"])
    job = TrainingJob(
        config=RunConfig.model_validate(work["config"]),
        sources=[Source("tasks", spec, Tasks("tasks", work["rows"], spec))],
        checkpoint_folder=lambda step: folder / f"step-{step}",
        weights_folder=folder / "weights",
    )
    async with open_training(job, ReportingStore()) as training:
        await training.run()


if __name__ == "__main__":
    given = Path(sys.argv[1])
    asyncio.run(train(json.loads(given.read_text()), given.parent))
