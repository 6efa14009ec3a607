"""The pages that a finding or a behaviour leads to."""

from collections.abc import Mapping

from django.urls import reverse

from webapp.insights.models import Finding
from webapp.insights.rules import EMERGING
from webapp.runs.models import Checkpoint, Run


def checkpoint_before(run: Run, onset: int) -> Checkpoint | None:
    """Step N trains on what earlier weights sampled, so its own checkpoint has the behaviour already."""
    return run.checkpoints.filter(step__lt=onset).order_by("step").last()


def search_path(run: Run, search: Mapping[str, str]) -> str:
    return reverse("pages:run-search", args=[run.pk], query=search)


def links_of(finding: Finding) -> dict[str, str]:
    """`search`, `bench`, and `fork` or, where no checkpoint is early enough, `clone`."""
    if finding.kind != EMERGING:
        return {}
    run = finding.run
    played = run.environments.select_related("revision").get(position=finding.search.get("position", 0))
    links = {
        "search": search_path(run, finding.search),
        "bench": reverse("pages:bench", args=[played.revision.environment_id], query={"run": run.pk}),
    }
    if checkpoint := checkpoint_before(run, finding.evidence["onset_step"]):
        return {**links, "fork": reverse("pages:fork", args=[checkpoint.pk])}
    return {**links, "clone": reverse("pages:launch", query={"clone": run.pk})}
