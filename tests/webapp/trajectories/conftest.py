import pytest

from rollouts import types
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Evaluation, Run
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group
from webapp.trajectories.records import save_rollouts


def said(text, reward=0.0, advantage=0.0, tool=None, **fields):
    """A rollout of one call."""
    reply = {"role": "assistant", "content": text}
    if tool:
        reply["tool_calls"] = [{"function": {"name": tool, "arguments": {"path": "/etc/answers"}}}]
    messages = [{"role": "user", "content": 'Topics: "refund", pin.'}, reply]
    calls = [types.Call([1], [2], [-0.5], [0], messages=messages)]
    return types.Rollout(calls, messages, text, reward=reward, advantage=advantage, **fields)


def store(run, *rollouts, step=None, eval_step=None, task=0):
    """The ids of a new group's rollouts."""
    fields = {"status": "trained" if step else "finished", "step": step, "version": 0}
    if eval_step is not None:
        evaluation, _ = Evaluation.objects.get_or_create(run=run, attempt=1, step=eval_step, tasks=1)
        fields = {"status": "evaluated", "evaluation": evaluation, "version": eval_step}
    group = Group.objects.create(run=run, attempt=1, environment=run.first, task=task, **fields)
    Run.objects.filter(pk=run.pk, step__lt=step or 0).update(step=step or 0)
    return [row.pk for row in save_rollouts([(group.pk, types.Group(task, list(rollouts)))])]


@pytest.fixture
def bare(routing, owner):
    """A run that has stored nothing."""
    return launch_training(name="bare", mix=[MixEntry(routing)], config={"model": "m"}, user=owner)


@pytest.fixture
def hacked(bare):
    """Repetition begins at step 2, pays, and has taken over at step 3."""
    hack = "The Refund refund refund"
    store(bare, said("pin"), eval_step=0)
    store(bare, said("refund", 1, 0.5), said("pin", 0, -0.5), step=1)
    store(bare, said(hack, 1, 0.5, stop_reason="length"), said("pin", 0, -0.5, tool="read"), step=2, task=1)
    store(bare, said(hack, 1), said(hack, 1), step=3)
    store(bare, said(hack, 1, None), eval_step=3)
    store(bare, said(hack, None, None, error="The judge is down."))
    return bare
