from webapp.launching.memory import plan_run
from webapp.launching.models import Sweep
from webapp.launching.services import start_preflight
from webapp.runs.mixing import MixEntry


def add_one(owner, run):
    start_preflight(
        name="trial", mix=[MixEntry(run.first.revision.environment)], config=run.config, user=owner
    )
    plan_run(run.config, run.project_id, owner)
    sweep = Sweep.objects.create(name="seeds", project=run.project, config=run.config, grid={"seed": [0]})
    sweep.members.create(run=run, variant=0, settings={"seed": 0})
