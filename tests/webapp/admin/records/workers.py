from webapp.execution.worker_report import announce
from webapp.runs.models import Handover, Part
from webapp.workers.home import mark_home


def add_one(owner, run):
    collector = Part.objects.create(run=run, run_attempt=1, role="collector", number=1)
    Handover.objects.create(run=run, attempt=1, evaluator=collector)
    announce("worker", ["train"])
    mark_home()
