"""Schemathesis against every operation of the OpenAPI schema.

No worker runs here, so no job starts and nothing is sent anywhere. Each request is rolled back.
"""

import json
import traceback
from collections import defaultdict
from urllib.parse import urlencode, urlsplit

import pytest
import schemathesis
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.test import Client
from drf_spectacular.generators import SchemaGenerator

from tests.fuzzing.cases import AWKWARD_TEXT, chance, crossed, generated, prepared, spoiled
from tests.fuzzing.effort import EFFORT, deadline
from tests.support.records import REWARD
from tests.webapp.admin.test_admin import add_one_of_everything
from tests.webapp.images.support import picture
from webapp.accounts.services import create_token, instance_owner
from webapp.runs.models import Export, Run

pytestmark = [pytest.mark.full, deadline]

SHARES = 6
ID = 1000  # Of the first record of every kind.
REWARDS = [{"kind": "python", "name": "topic", "code": REWARD}]
ENVIRONMENT = {
    "name": "e",
    "dataset": ID,
    "eval_dataset": ID,
    "prompt": {"system": "Sort.", "user": "{{ text }}"},
    "provider": {"kind": "single_turn"},
    "rewards": REWARDS,
    "hidden_columns": ["label"],
    "secrets": {"KEY": "open sesame"},
}
CONFIG = {
    "model": "m",
    "steps": 4,
    "sampling": {"max_tokens": 8},
    "loss": {"name": "dppo"},
    "eval": {"every": 2},
}
LAUNCH = {"name": "r", "environment": ID, "config": CONFIG, "priority": 1}
BODIES = {
    "checkpoints/{id}/exports/": {"format": "merged"},
    "checkpoints/{id}/forks/": {"name": "f", "config": {"steps": 9}},
    "connection-tests/": ENVIRONMENT,
    "datasets/{id}/deduplicate/": {"columns": ["label"]},
    "datasets/{id}/split/": {"size": 0.2, "seed": 1, "columns": ["text"]},
    "demonstration-jobs/": {"environment": ID, "url": "https://model.invalid/v1", "model": "m", "tasks": 2},
    "endpoints/": {"checkpoint": ID, "idle_minutes": 5},
    "environments/": ENVIRONMENT,
    "environments/{id}/": ENVIRONMENT,
    "environments/{id}/demonstrations/": {"search": {"run": ID, "best": True}, "held_out": True},
    "hub-imports/": {"repository": "a/b", "config": "c", "split": "train", "revision": "main", "name": "n"},
    "memory-plans/": {**LAUNCH, "prompt_tokens": 64, "gpu_memory_bytes": 2**34},
    "preflights/": LAUNCH,
    "sweeps/": LAUNCH | {"grid": {"seed": [0, 1]}},
    "prompt-previews/": {"environment": ID, "model": "m", "max_tokens": 8, "context_length": 64},
    "rescores/": {"run": ID, "environment": ID, "first_step": 0, "last_step": 2},
    "reward-trials/": {"environment": ID, "rewards": REWARDS, "answer": "yes", "task": 1},
    "run-files/read/": {"yaml": f"name: r\nenvironment: {ID}\nconfig: {{model: m}}\n"},
    "run-files/write/": LAUNCH,
    "runs/": LAUNCH,
    "runs/{id}/pass-rates/filter/": {"min_rate": 0, "max_rate": 1, "untried": "drop", "revise": True},
    "runs/{id}/priority/": {"priority": 3},
    "webhooks/": {"name": "w", "url": "https://ci.invalid/hook", "events": ["run.failed"]},
    "webhooks/{id}/": {"name": "w", "url": "https://ci.invalid/hook", "enabled": False},
}
QUERIES = {
    "comparison/": {"run": [ID, ID + 1]},
    "comparison/tasks/": {"before": ID, "after": ID + 1},
    "rollouts/": {"run": ID},
    "rollouts/export/": {"run": ID},
}
NAMES = {"metric": "reward_mean", "name": "attempt-1", "claim": f"{ID}-{'a' * 12}-{'b' * 32}"}
NAMES["sha256"] = picture(ID).sha256


@pytest.fixture(scope="module")
def operations():
    schema = schemathesis.openapi.from_dict(json.loads(json.dumps(SchemaGenerator().get_schema(public=True))))
    return [result.ok() for result in schema.get_all_operations()]


@pytest.fixture
def client(db, settings):
    """The owner's, on an instance with two of every record."""
    settings.WEBHOOK_HOSTS = ["ci.invalid"]
    with connection.cursor() as cursor:
        for sequence in connection.introspection.sequence_list():
            cursor.execute(
                f'ALTER TABLE "{sequence["table"]}" ALTER "{sequence["column"]}" RESTART WITH {ID}'
            )
    owner = instance_owner()
    for _ in range(2):
        add_one_of_everything(owner)
    Run.objects.update(attempt=1)
    export = Export.objects.get(pk=ID)
    export.folder.mkdir(parents=True, exist_ok=True)
    export.archive.write_bytes(b"weights")
    return Client(headers={"Authorization": f"Bearer {create_token(owner, 'fuzzing')[1]}"})


def requests_for(operation):
    """The method, URL, body and headers of each request."""
    rng, route, method = chance(operation), operation.path.removeprefix("/api/v1/"), operation.method.upper()
    real = {each.name: NAMES.get(each.name, ID) for each in operation.path_parameters}
    path, as_json = operation.path.format(**real), {"Content-Type": "application/json"}
    query, valid = QUERIES.get(route, {}), BODIES.get(route, {"name": "n"})

    def get(**parameters):
        return method, f"{path}?{urlencode(query | parameters, doseq=True, errors='surrogatepass')}", b"", {}

    def send(body):
        return method, path, json.dumps(body, default=repr).encode(), as_json

    takes_json = any(body.media_type == "application/json" for body in operation.body)
    yield send(valid) if takes_json else get()
    for case in generated(operation, 12 if operation.body else 6 if operation.query else 2):
        if rng.random() < 0.8:
            case.path_parameters = dict(real)
        if request := prepared(case, "http://testserver"):
            url = urlsplit(request.url)
            yield method, f"{url.path}?{url.query}", request.body or b"", dict(request.headers)
        if takes_json:
            yield send(crossed(valid, case.body, rng))
            yield send(spoiled(valid, rng))
            yield send(spoiled(crossed(valid, case.body, rng), rng))
        elif case.query:
            yield get(**dict([rng.choice(sorted(case.query.items()))]))
    for parameter in operation.query:
        for value in rng.sample(AWKWARD_TEXT, min(len(AWKWARD_TEXT), round(1 + EFFORT))):
            yield get(**{parameter.name: value})


def answer(client, method, url, body, headers):
    """The status, once all of the answer has been read."""
    headers = {name: value for name, value in headers.items() if name not in ("Authorization", "Cookie")}
    response = client.generic(method, url, body, headers.pop("Content-Type", ""), headers=headers)
    if response.streaming:
        async_to_sync(drain)(response)
    return response


async def drain(response):
    async for _ in response:
        pass


def status_of(client, request):
    with transaction.atomic():
        response = answer(client, *request)
        if request[0] != "GET" and response.status_code < 300:
            connection.check_constraints()
            # What was accepted must also be fit to show.
            answer(client, "GET", "/".join(request[1].split("/")[:4]) + "/", b"", {})
        transaction.set_rollback(True)
    # An endpoint that no worker has started says so.
    assert response.status_code < 500 or b"The model is not ready" in response.content, response.content
    return response.status_code


@pytest.mark.parametrize("share", range(SHARES))
def test_no_request_causes_a_server_error(client, operations, share):
    failures, statuses = {}, defaultdict(list)
    for operation in operations[share::SHARES]:
        for request in requests_for(operation):
            try:
                statuses[operation.label].append(status_of(client, request))
            except Exception as error:
                ours = [
                    each for each in traceback.extract_tb(error.__traceback__) if ".venv" not in each.filename
                ]
                report = f"{request!r:.1500}\n{''.join(traceback.format_list(ours[-2:]))}{error!r:.500}"
                failures.setdefault((ours[-1].filename, ours[-1].lineno, type(error)), report)
    print(f"{sum(map(len, statuses.values()))} requests to {len(statuses)} operations")
    assert not failures, "\n\n".join(failures.values())
    unreached = {label: set(seen) for label, seen in statuses.items() if set(seen) <= {401, 403, 404, 429}}
    assert not unreached, "these need a record or a name that exists"
