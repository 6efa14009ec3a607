"""What the claims' routes settle before they ask a collector."""

import pytest

from tests.webapp.projects.conftest import person
from webapp.runs.models import Run

CLAIM = "claims/{}-" + "a" * 12 + "-" + "b" * 32


@pytest.mark.parametrize("verb", ["finish", "renew"])
def test_a_claim_needs_a_member_of_its_runs_project(project, elsewhere, verb):
    path = f"{CLAIM.format(Run.objects.earliest('pk').pk)}/{verb}/"
    for role, status in ((None, 404), ("viewer", 403), ("member", 202)):
        who = person(str(role), {elsewhere: "owner"} | ({project: role} if role else {}))
        assert who.api.post(path, {"reward": 1}).status_code == status


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "reward"),
        ({"reward": "high"}, "reward"),
        ({"reward": "NaN"}, "reward"),
        ({"reward": 1e40}, "reward"),
        ({"rewards": 1}, "rewards"),
        ({"reward": 0, "error": "No disk."}, "error"),
        ({"reward": 1, "info": [1]}, "info"),
        ({"turn_rewards": 1}, "turn_rewards"),
    ],
)
def test_a_bad_verdict_is_refused_by_its_field(project, body, field):
    run, member = Run.objects.earliest("pk"), person("member", {project: "member"})
    response = member.api.post(f"{CLAIM.format(run.pk)}/finish/", body)
    assert (response.status_code, list(response.json())) == (400, [field])


def test_only_a_live_run_with_an_external_environment_has_claims(project):
    run, member = Run.objects.earliest("pk"), person("member", {project: "member"})
    for status, answer in (("running", 409), ("failed", 410)):
        Run.objects.filter(pk=run.pk).update(status=status)
        assert member.api.post(f"runs/{run.pk}/claims/").status_code == answer
