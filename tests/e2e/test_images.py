import pytest

from tests.support.instance import ENDED
from tests.support.vision import noise_image, save_vision_model
from tests.support.waiting import wait_until

pytestmark = pytest.mark.full
IMAGES = [noise_image(number) for number in range(4)]
# The corner's colour shows which image the reward was given, and the length keeps groups from being flat.
CODE = """
def reward(completion, task):
    return 1000 * task["image"].open().getpixel((0, 0))[0] + len(completion)
"""


def test_images_reach_a_separate_collector_a_resumed_run_a_trial_and_a_rescore(instance, tmp_path):
    dataset = instance.upload([{"image": each.url} for each in IMAGES], name="noise")
    environment = instance.post(
        "environments/",
        name="noise",
        dataset=dataset,
        prompt={"user": "What is it?", "images": ["image"]},
        rewards=[{"kind": "python", "code": CODE}],
    )["id"]
    settings = {"processor_kwargs": {"do_image_splitting": False}, "max_staleness": 0}
    run = instance.launch(environment, save_vision_model(tmp_path / "model"), steps=1, **settings)
    instance.wait_for(run, "succeeded")
    instance.post(f"runs/{run}/resume/", config={"steps": 2, "placement": "separate"})
    instance.wait_for(run, "succeeded", step=2)

    steps = instance.results(f"runs/{run}/metrics/")
    assert steps[1]["collectors"] == 1
    # The learner read these calls from Postgres, so it would disagree if it had been given other images.
    assert all(each["logprob_gap"] < 1e-4 and each["grad_norm"] > 0 for each in steps)
    corners = [each.open().getpixel((0, 0))[0] for each in IMAGES]
    for rollout in instance.results(f"runs/{run}/rollouts/"):
        assert rollout["reward"] // 1000 == corners[rollout["task"]]

    def result(path):
        wait_until(lambda: instance.get(path)["status"] in ENDED, 120, f"{path} has not ended")
        job = instance.get(path)
        assert job["status"] == "succeeded", job["error"]
        return job

    trial = instance.post("reward-trials/", environment=environment, answer="ab", probe=False)
    rescore = f"rescores/{instance.post('rescores/', run=run)['id']}/"
    group = result(f"reward-trials/{trial['id']}/")["result"]["groups"][0]
    assert group["rollouts"][0]["reward"] == 1000 * corners[group["task"]] + 2
    result(rescore)
    rescored = instance.get(f"{rescore}summary/")["steps"]
    assert [each["after"] for each in rescored] == pytest.approx([each["reward_mean"] for each in steps])
