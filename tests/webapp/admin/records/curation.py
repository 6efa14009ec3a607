from webapp.curation.models import DemonstrationJob


def add_one(owner, run):
    job = DemonstrationJob.objects.create(
        project=run.project,
        name="demonstrations",
        revision=run.first.revision,
        remote={"url": "https://model.invalid/v1", "model": "strong"},
        tasks=2,
        samples=1,
        min_reward=1,
    )
    job.played.create(task=0, rows=[])
