import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.config import RunConfig
from webapp.jobs.needs import QUEUES, needs_of
from webapp.workers.pool import Machine, Pool


def machine(name, gpus=0, slots=2, queues=QUEUES, **fields):
    devices = {
        "cuda": [f"{name}/gpu{at}" for at in range(gpus)],
        "cpu": [f"{name}/cpu{at}" for at in range(slots)],
    }
    return Machine(name, queues, devices, **fields)


def needs(**settings):
    return needs_of(RunConfig(model="m", **settings))


shapes = st.tuples(st.integers(0, 4), st.integers(1, 3), st.sets(st.sampled_from(QUEUES)), st.booleans())
learners = st.fixed_dictionaries({"processes": st.integers(1, 3), "nodes": st.integers(1, 3)})
runs = st.fixed_dictionaries({"learner": learners, "placement": st.sampled_from(["colocated", "separate"])})


@given(st.lists(shapes, max_size=4), st.lists(runs, max_size=6))
def test_no_device_is_granted_twice_and_a_refusal_takes_nothing(shapes, runs):
    machines = {
        str(at): machine(str(at), gpus, slots, queues, is_up=up)
        for at, (gpus, slots, queues, up) in enumerate(shapes)
    }
    pool, granted = Pool(list(machines.values())), []
    for wanted in (needs(**settings) for settings in runs):
        expected = Pool(list(machines.values()), granted).take(wanted)
        grants = pool.take(wanted)
        assert grants == expected
        if grants is None:
            assert pool.why_not(wanted)
            continue
        assert pool.obstacle(wanted) is None
        nodes = [grant.worker for grant, need in zip(grants, wanted, strict=True) if need.is_node]
        assert len(set(nodes)) == len(nodes)
        for grant, need in zip(grants, wanted, strict=True):
            assert machines[grant.worker].is_up and need.queue in machines[grant.worker].queues
            assert len(grant.devices) == need.gpus
            granted += grant.devices
    assert len(set(granted)) == len(granted)


def test_a_learner_leaves_its_collector_the_only_worker_that_could_take_it():
    pool = Pool([machine("both", gpus=1), machine("train", gpus=2, queues=["train"])])
    assert [grant.worker for grant in pool.take(needs(placement="separate"))] == ["train", "both"]


def test_a_gpu_is_awaited_even_while_its_worker_is_down():
    pool = Pool([machine("cpu"), machine("gpu", gpus=1, is_up=False)])
    assert pool.take(needs()) is None and "cannot give it 1 GPU" in pool.why_not(needs())
    assert pool.take(needs(device="cpu"))[0].devices == ["cpu/cpu0"]


def test_a_large_job_is_not_passed_on_the_devices_that_it_waits_for():
    pool, large = Pool([machine("a", gpus=2)], taken=["a/gpu0"]), needs(learner={"processes": 2})
    assert pool.take(large) is None and pool.why_not(large) == "Waiting for 2 GPUs to come free"
    pool.hold_for(large)
    assert pool.take(needs()) is None and pool.why_not(needs()) == "Waiting behind a larger job"
    assert pool.take(needs(device="cpu"))


def test_a_server_with_its_own_gpus_gets_them_on_the_learners_worker():
    pool = Pool([machine("a", gpus=4), machine("b", gpus=3, has_vllm=True)])
    [grant] = pool.take(needs(engine={"vllm": {"tensor_parallel": 2}}))
    assert grant.devices == ["b/gpu0", "b/gpu1", "b/gpu2"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"learner": {"processes": 4}}, "4 GPUs on one worker, and the most that any has is 1"),
        ({"learner": {"nodes": 2}}, "its learner on 2 workers"),
        ({"placement": "separate"}, "2 GPUs at once, for its learner and a collector"),
        ({"engine": {"kind": "vllm"}}, "needs vLLM"),
    ],
)
def test_what_could_never_be_placed_is_named(settings, cause):
    assert cause in Pool([machine("a", gpus=1)]).obstacle(needs(**settings))
    assert Pool([]).obstacle(needs(**settings)) is None
