import pytest

from webapp.environments.services import Draft, create_environment
from webapp.runs.mixing import MixEntry
from webapp.runs.services import launch_training


@pytest.fixture
def sums(owner, stored):
    """Six tasks to train on, and two that are held out."""
    rows = [{"question": f"{a} + 2", "answer": str(a + 2)} for a in range(8)]
    spec = {
        "prompt": {"user": "{{ question }}"},
        "rewards": [{"kind": "exact_match"}],
        "train_calls": {"skip_containing": ["Name this session"]},
    }
    draft = Draft(name="sums", dataset=stored(rows[:6]), eval_dataset=stored(rows[6:]), spec=spec)
    return create_environment(draft, user=owner)


@pytest.fixture
def run(owner, sums):
    return launch_training(name="tried", mix=[MixEntry(sums)], config={"model": "m"}, user=owner)
