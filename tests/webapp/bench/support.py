from webapp.demo import recipe
from webapp.execution.kinds import module_of
from webapp.jobs.lease import Lease
from webapp.workers.release import release

HACKABLE = recipe.REWARD.replace("1 / len(words)", "1.0")


def rewards_of(code):
    return [{"kind": "python", "name": "topic", "code": code}]


def perform_job(model, pk):
    """Does in this process what a worker's subprocess would."""
    lease = Lease.take(model, pk)
    assert module_of(model).perform(lease, model.objects.get(pk=pk).secrets())
    with lease.writing() as job:
        release(job, "succeeded")
