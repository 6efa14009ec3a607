from webapp.insights.models import BehaviourCounts, Finding, Tally


def add_one(owner, run):
    Tally.objects.create(run=run, trained=1, unscored=1)
    Finding.objects.create(
        run=run, kind="unscored", question="correct", title="Unscored", evidence={}, step=1, last_step=2
    )
    sizes = {"attempt": 1, "first_step": 1, "last_step": 1, "rollouts": 8, "groups": 1, "floor": 0}
    BehaviourCounts.objects.create(run=run, environment=run.first, rows=b"", examples={}, **sizes)
