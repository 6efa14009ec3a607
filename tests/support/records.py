"""Records whose text is as awkward as a model's can be."""

import io
import json

from rollouts import types
from webapp.environments.models import Task
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Evaluation, Export, Run, Step
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group
from webapp.trajectories.records import save_rollouts

AWKWARD = "<script>alert(1)</script> nul\0 surrogate\ud800"
SHOWN = "&lt;script&gt;alert(1)&lt;/script&gt; nul\ufffd surrogate\ufffd"
REWARD = "def reward(completion, task):\n    return float(completion == task['label'])\n"
CONVERSATION = [
    {"role": "user", "content": AWKWARD},
    {
        "role": "assistant",
        "content": "<think>I should add.</think>",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": AWKWARD}}}],
    },
    {"role": "tool", "name": "add", "content": "forty-two"},
    {"role": "assistant", "content": AWKWARD},
]
RESULTS = {
    "samples": 2,
    "rollouts": 2,
    "unscored": 0,
    "length_mean": 3.0,
    "seconds": 4.0,
    "components": {"items": 0.625},
    "stop_reasons": {"stop": 1.0},
    "pass_at": {"1": {"mean": 0.5, "low": 0.1, "high": 0.9}, "2": {"mean": 0.75, "low": None, "high": None}},
}


def make_dataset(user, rows=30):
    lines = (json.dumps({"text": f"question {index}", "label": "yes"}) for index in range(rows))
    file = io.BytesIO("\n".join(lines).encode())
    dataset = create_dataset(name="questions", file=file, filename="questions.jsonl", reuse=False, user=user)
    Task.objects.filter(dataset=dataset, index=0).update(data={"text": AWKWARD, "label": "yes", "items": 7})
    return dataset


def make_environment(user):
    spec = {
        "prompt": {"user": "{{ text }}"},
        "rewards": [{"kind": "python", "name": "topic", "code": REWARD}],
    }
    dataset = make_dataset(user)
    return create_environment(
        Draft(name="routing", dataset=dataset, eval_dataset=dataset, spec=spec), user=user
    )


def make_run(user, **config):
    """A run after two steps, with one of every record that a run leaves."""
    config = {"model": "tiny", "steps": 4, **config}
    run = launch_training(name="first try", mix=[MixEntry(make_environment(user))], config=config, user=user)
    Run.objects.filter(pk=run.pk).update(status="running", step=2, notices=[AWKWARD])
    for step, reward in enumerate([None, 0.375], 1):
        Step.objects.create(run=run, attempt=1, step=step, metrics={"reward_mean": reward})
    add_group(run, status="trained", step=2)
    add_evaluation(run)
    checkpoint = Checkpoint.objects.create(run=run, attempt=1, step=2, relative_path="saved/2", size_bytes=9)
    Export.objects.create(checkpoint=checkpoint, format="merged", status="succeeded", size_bytes=8)
    return Run.objects.get(pk=run.pk)


def add_evaluation(run):
    evaluation = Evaluation.objects.create(
        run=run, attempt=1, step=0, tasks=1, reward_mean=0.625, metrics=RESULTS
    )
    add_group(run, status="evaluated", evaluation=evaluation)


def add_group(run, **fields):
    """Two rollouts: one with two traces, and one that failed before any call."""
    aside = [{"role": "assistant", "content": "a side call"}]
    calls = [
        types.Call([1, 2], [3, 4], [-0.5, -1.0], [0, 1], messages=CONVERSATION[:2]),
        types.Call([1, 2, 3, 4, 5], [6], [-0.25], [1], parent=0, messages=CONVERSATION[2:]),
        types.Call([7], [8], [-2.0], [1], trained=False, messages=aside),
    ]
    scores = {"topic": types.Score(1.0, notes={"reasoning": "It names the topic.", "raw": AWKWARD})}
    rollouts = [
        types.Rollout(calls, CONVERSATION, AWKWARD, scores=scores, reward=1.0, advantage=0.707),
        types.Rollout(
            [], stop_reason="error", error="It broke.", scores={"topic": types.Score(error=AWKWARD)}
        ),
    ]
    group = Group.objects.create(run=run, attempt=1, version=0, environment=run.first, task=0, **fields)
    save_rollouts([(group.pk, types.Group(0, rollouts))])
