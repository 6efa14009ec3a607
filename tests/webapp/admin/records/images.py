from tests.webapp.images.support import picture
from webapp.curation.models import DemonstratedImage, DemonstratedTask
from webapp.environments.models import DatasetImage
from webapp.images.store import hold_images
from webapp.trajectories.models import RolloutImage


def add_one(owner, run):
    (image,) = hold_images(run.project_id, [], [picture(run.pk)]).values()
    DatasetImage.objects.create(dataset=run.first.dataset, image_id=image)
    RolloutImage.objects.create(rollout=run.rollouts.earliest("pk"), image_id=image)
    DemonstratedImage.objects.create(played=DemonstratedTask.objects.latest("pk"), image_id=image)
