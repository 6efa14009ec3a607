"""Fills the browsing benchmark's home: `python -m benchmarks.browsing_load HOME ROLLOUTS`.

The large tables are loaded once and kept. All else is made anew each time, so a kept home outlives changes
to the rest of the schema.
"""

import io
import json
import math
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from django.db import connection, transaction
from django.forms import model_to_dict

from benchmarks import browsing_rows as rows
from trainer.metrics.names import STEP_METRICS
from webapp.local.database import migrate, set_up_django
from webapp.local.services import running_services

LARGE = [f"trajectories_{table}" for table in rows.COLUMNS]
MARKER = "browsing-benchmark.json"


def prepare(home: Path, rollouts: int) -> None:
    marker = home / MARKER
    if os.environ.get("DATABASE_URL") or (home.exists() and any(home.iterdir()) and not marker.exists()):
        raise SystemExit(
            "The benchmark empties its database. Unset DATABASE_URL, and give it a home of its own."
        )
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    marker.touch()
    with running_services(home) as services:
        set_up_django(home, services)
        _set_large_tables_aside()
        migrate()
        wanted = json.dumps(
            {
                "rollouts": rollouts,
                "runs": len(rows.run_shapes(rollouts)),
                "schema": _schema_of_large_tables(),
            }
        )
        keys = _foreign_keys()
        _make_runs(rollouts)
        if marker.read_text() == wanted:
            _bring_large_tables_back()
        else:
            marker.write_text("")
            _sql("DROP SCHEMA IF EXISTS kept CASCADE")
            _load(rollouts)
            marker.write_text(wanted)
        for table, name, definition in (
            keys - _foreign_keys()
        ):  # Deleting checks them, so it is timed with them.
            _sql(f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition} NOT VALID")
        for table in LARGE:  # So that runs can be launched in a kept home.
            if not table.endswith("transcript"):
                _sql(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}")
        _sql("ANALYZE")
        connection.close()


def _sql(statement: str, *values: Any) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, values or None)
        return list(cursor.fetchall()) if cursor.description else []


@transaction.atomic
def _set_large_tables_aside() -> None:
    is_interrupted = bool(_sql("SELECT 1 FROM pg_namespace WHERE nspname = 'kept'"))
    _sql("CREATE SCHEMA IF NOT EXISTS kept")
    for (table,) in _sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        is_kept = table in LARGE and not is_interrupted
        _sql(f"ALTER TABLE {table} SET SCHEMA kept" if is_kept else f"DROP TABLE {table} CASCADE")


@transaction.atomic
def _bring_large_tables_back() -> None:
    for table in LARGE:
        _sql(f"DROP TABLE {table} CASCADE")
        _sql(f"ALTER TABLE kept.{table} SET SCHEMA public")
    _sql("DROP SCHEMA kept")


def _indexes() -> list[tuple[Any, ...]]:
    """The names and definitions of those that no constraint owns."""
    return _sql(
        "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'public' AND tablename = ANY(%s) "
        "AND indexname NOT IN (SELECT conname FROM pg_constraint) ORDER BY 1",
        LARGE,
    )


def _foreign_keys() -> set[tuple[Any, ...]]:
    definition = "replace(pg_get_constraintdef(oid), ' NOT VALID', '')"
    return set(
        _sql(
            f"SELECT conrelid::regclass::text, conname, {definition} FROM pg_constraint "
            "WHERE contype = 'f' AND connamespace = 'public'::regnamespace"
        )
    )


def _schema_of_large_tables() -> list[tuple[Any, ...]]:
    return _indexes() + _sql(
        "SELECT table_name, column_name, data_type FROM information_schema.columns "
        "WHERE table_schema = 'public' AND table_name = ANY(%s) ORDER BY 1, 2",
        LARGE,
    )


def _load(rollouts: int) -> None:
    """The foreign keys and the indexes come afterwards."""
    began, indexes = time.monotonic(), _indexes()
    for table, name, _ in _foreign_keys():
        if table in LARGE:
            _sql(f"ALTER TABLE {table} DROP CONSTRAINT {name}")
    for name, _ in indexes:
        _sql(f"DROP INDEX {name}")
    with transaction.atomic(), connection.cursor() as cursor:
        for table in LARGE:  # Compressing would take longer than all the rest of the copying.
            _sql(f"ALTER TABLE {table} SET (toast_tuple_target = 8160)")
        _sql(f"TRUNCATE {', '.join(LARGE)} CASCADE")  # Which lets COPY write rows that need no vacuum.
        for batch in rows.batches(rollouts):
            for table, lines in batch.items():
                columns = ", ".join(rows.COLUMNS[table].split())
                with cursor.copy(f"COPY trajectories_{table} ({columns}) FROM STDIN (FREEZE)") as copy:
                    copy.write("".join(lines))
    print(f"Copied {rollouts:,} rollouts in {time.monotonic() - began:.0f} s. Indexing them.", flush=True)
    _sql("SET maintenance_work_mem = '256MB'")
    for _, definition in indexes:
        _sql(definition)
    print(f"Loaded in {time.monotonic() - began:.0f} s.", flush=True)


@transaction.atomic
def _make_runs(rollouts: int) -> None:
    """In empty tables, so that they get the ids that the large tables name."""
    from webapp.accounts.services import instance_owner
    from webapp.environments.services import Draft, create_dataset, create_environment
    from webapp.runs.mixing import MixEntry
    from webapp.runs.models import Evaluation, Run, RunEnvironment, Step
    from webapp.runs.services import launch_training

    owner, chance = instance_owner(), random.Random(2)
    cases = "\n".join(["case", *map(str, range(rows.TASKS))]).encode()
    dataset = create_dataset(name="cases", file=io.BytesIO(cases), filename="cases.csv", user=owner)
    spec = {
        "prompt": {"user": "Explain case {{ case }} in a paragraph."},
        "rewards": [{"kind": "python", "name": "quality", "code": "def reward(completion):\n    return 0"}],
    }
    draft = Draft(name="explaining", dataset=dataset, eval_dataset=dataset, spec=spec)
    mix = [MixEntry(create_environment(draft, user=owner))]
    first = launch_training(name="run", mix=mix, config={"model": "m"}, user=owner)
    shapes = rows.run_shapes(rollouts)
    runs = [_run(first, shape) for shape in shapes]
    Run.objects.bulk_update(runs[:1], ["name", "config", "status", "attempt", "step", "total_steps", "phase"])
    Run.objects.bulk_create(runs[1:], 500)
    pinned = model_to_dict(first.first, ["position", "name", "weight"])
    pinned |= {"revision": first.first.revision, "dataset": dataset, "eval_dataset": dataset}
    RunEnvironment.objects.bulk_create(RunEnvironment(run=run, **pinned) for run in runs[1:])
    steps = (
        Step(run_id=shape.id, attempt=1, step=step, metrics=_metrics(step, shape, chance))
        for shape in shapes
        for step in range(1, shape.steps + 1)
    )
    Step.objects.bulk_create(steps, 1000)
    evaluations = (
        Evaluation(
            run_id=shape.id,
            attempt=1,
            step=step,
            tasks=rows.HELD_OUT_TASKS,
            reward_mean=0.3 + 0.5 * step / shape.steps + 0.2 * chance.random(),
        )
        for shape in sorted(shapes, key=lambda shape: not shape.is_large)
        for step in rows.evaluated_steps(shape) or range(0, shape.steps + 1, 2)
    )
    Evaluation.objects.bulk_create(evaluations, 1000)


def _run(first: Any, shape: rows.RunShape) -> Any:
    """A copy of the first, which is much quicker than a launch."""
    config = first.config | {
        name: getattr(shape, name) for name in ("steps", "groups_per_step", "group_size")
    }
    config |= {
        "seed": shape.id % 3,
        "optimizer": config["optimizer"] | {"learning_rate": (1 + shape.id % 7) / 1e5},
    }
    return type(first)(
        pk=first.pk if shape.id == 1 else None,
        project=first.project,
        created_by=first.created_by,
        name=f"run {shape.id}",
        config=config,
        tags=["even"] if shape.id % 2 == 0 else [],
        status="succeeded",
        attempt=1,
        step=shape.steps,
        total_steps=shape.steps,
    )


def _metrics(step: int, shape: rows.RunShape, chance: random.Random) -> dict[str, Any]:
    """The large run has every metric, as has the last step of the others, which the table of runs reads."""
    metrics: dict[str, Any] = {}
    for name, metric in STEP_METRICS.items() if shape.is_large or step == shape.steps else ():
        value = 0.2 + 0.1 * math.sin(step / 500) + 0.05 * chance.random()
        metrics[name] = {"quality": value} if metric.series else value
    reward = 0.4 + 0.5 * step / shape.steps + 0.1 * chance.random()
    return metrics | {"reward_mean": reward, "train_seconds": 3.0 * step}


if __name__ == "__main__":
    prepare(Path(sys.argv[1]).resolve(), int(sys.argv[2]))
