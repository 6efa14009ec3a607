from webapp.runs.models import Change


def add_one(owner, run):
    settings = {"steps": {"old": 2, "new": 4}}
    Change.objects.create(run=run, attempt=1, step=2, settings=settings, effect=1, created_by=owner)
