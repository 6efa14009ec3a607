from rollouts import types
from tests.support.records import make_run
from webapp.accounts.services import instance_owner
from webapp.trajectories.models import Group
from webapp.trajectories.records import load_groups, save_rollouts


def test_a_rollout_whose_environment_reported_nan_is_stored(db):
    run = make_run(instance_owner())
    group = Group.objects.create(
        run=run, attempt=1, version=0, environment=run.first, task=0, status="trained"
    )
    rollout = types.Rollout(
        [], info={"speed": [float("nan"), float("-inf"), 1.5], "note": "\0\ud800"}, reward=1
    )
    save_rollouts([(group.pk, types.Group(0, [rollout]))])
    [stored] = load_groups([group.pk])[0].rollouts
    assert (stored.info, stored.reward) == ({"speed": [None, None, 1.5], "note": "\0\ud800"}, 1)
