"""Plays a real agent in the sandbox, whose only network is the gateway, and tells what its rollout trains."""

import json

from rollouts.schema import parse
from rollouts.types import Group, Rollout
from tests.support.scripted import TOKENIZER, play, scripted_sampler
from trainer.algorithm.batch import make_batch
from trainer.algorithm.packing import pack_samples
from trainer.config import RunConfig

CONTEXT = 150_000


def calling(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def solve(agent, script, prompt="Fix add() in maths.py.", **spec):
    """The rollout, which its verifier has passed, and every reply that the engine gave. A list is read in turn."""
    replies = []

    def recorded(prompt):
        replies.append(script[len(replies)] if isinstance(script, list) else script(prompt))
        return replies[-1]

    (rollout,) = await play(
        None,
        size=1,
        sampler=scripted_sampler(recorded, context_length=CONTEXT),
        prompt={"user": prompt},
        provider={"kind": "command", "timeout": 200, **agent},
        retries=0,
        **spec,
    )
    assert (rollout.reward, rollout.stop_reason) == (1, "stop"), (rollout.error, rollout.info)
    assert rollout.info["exit_code"] == 0, rollout.info
    return rollout, replies


def trained_ids(rollout):
    """Each stretch of tokens that carries loss, checked against the packed trees."""
    failed = Rollout(calls=[], reward=0.0)  # So that the group is not flat.
    batch = make_batch([Group(0, [rollout, failed])], parse(RunConfig, {"model": "scripted"}))
    found = []
    for pack in pack_samples(batch.samples, budget=10 * CONTEXT):
        assert len(set(pack.predictors())) == sum(len(each.call.output_ids) for each in pack.samples)
        for path, sample in zip(pack.paths, pack.samples, strict=True):
            assert [pack.tokens[slot] for slot in path.slots] == sample.call.ids[:-1]
            found.append(sample.call.output_ids)
    return sorted(found)


def sampled_ids(replies):
    """What `trained_ids` gives if just these replies train, each with the token that ends its turn."""
    return sorted([*TOKENIZER.encode(reply), TOKENIZER.eos_token_id] for reply in replies)


def shown_before(rollout, index):
    """The text that a call's prompt adds to its parent."""
    call = rollout.calls[index]
    known = 0 if call.parent is None else len(rollout.calls[call.parent].ids)
    return TOKENIZER.decode(call.prompt_ids[known:])
