import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from webapp.runs.models import Checkpoint, Evaluation, Step


def test_pages_hold_100_and_lead_through_every_row(api):
    dataset = api.upload(("n\n" + "\n".join(map(str, range(1100)))).encode()).json()["id"]
    path, seen = f"datasets/{dataset}/rows/", []
    assert len(api.results(path, page_size=5000)) == 1000
    while path:
        page = api.get(path).json()
        assert (set(page), len(page["results"])) == ({"results", "next"}, 100)
        seen += [row["index"] for row in page["results"]]
        path = page["next"]
    assert seen == list(range(1100))


@pytest.fixture
def several_of_each(api, run, definition, store_group):
    for number in range(1, 5):
        api.upload(b"text\nhello\n", reuse=False)
        environment = api.create("environments/", **definition)["id"]
        api.patch(f"environments/{run.first.revision.environment_id}/", {"max_concurrency": number})
        api.create("runs/", name="r", environment=environment, config={"model": "m"})
        owned = {"run": run, "attempt": 1, "step": number}
        Step.objects.create(**owned, metrics={})
        store_group([1.0], evaluation=Evaluation.objects.create(**owned, tasks=1))
        checkpoint = Checkpoint.objects.create(**owned, relative_path="x", size_bytes=1)
        api.create(f"checkpoints/{checkpoint.pk}/exports/")


def test_longer_pages_take_no_more_queries(api, run, several_of_each):
    def queries(path, size):
        with CaptureQueriesContext(connection) as captured:
            assert len(api.results(path, page_size=size)) == size
        return len(captured)

    paths = ["datasets/", "environments/", "runs/", "rollouts/", "exports/"]
    paths += [f"runs/{run.pk}/{part}/" for part in ("metrics", "evals", "events", "rollouts", "checkpoints")]
    for path in [*paths, f"environments/{run.first.revision.environment_id}/revisions/"]:
        assert queries(path, 1) == queries(path, 4), path
