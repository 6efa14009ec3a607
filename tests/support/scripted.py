"""An engine that says what it is told to, in place of a model that is large enough to say it."""

import asyncio

from rollouts.chat.format import ChatFormat
from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Source, open_mixture
from rollouts.engines.base import Sampling
from rollouts.environment import EnvironmentSpec
from rollouts.policy import Sampler
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from rollouts.types import Call
from tests.support.models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


class ScriptedEngine:
    """`script` takes the prompt's text and gives the reply, as text or as ids. A list is read out in turn."""

    def __init__(self, script, tokenizer=TOKENIZER, context_length=4096):
        replies = iter(script) if isinstance(script, list) else None
        self.script = (lambda _: next(replies)) if replies else script
        self.tokenizer, self.context_length = tokenizer, context_length

    async def generate(self, request):
        reply = self.script(self.tokenizer.decode(request.prompt_ids))
        await asyncio.sleep(0)
        ids = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        if not request.stop_ids.intersection(ids[-1:]):
            ids = [*ids, self.tokenizer.eos_token_id]
        ids = ids[: request.sampling.max_tokens]
        finish_reason = "stop" if ids[-1] in request.stop_ids else "length"
        logprobs = [-1 - index / 100 for index in range(len(ids))]
        return Call(request.prompt_ids, ids, logprobs, [0] * len(ids), finish_reason=finish_reason)


def scripted_sampler(script, tokenizer=TOKENIZER, max_tokens=256, context_length=4096):
    engine = ScriptedEngine(script, tokenizer, context_length)
    return Sampler(engine, ChatFormat(tokenizer), Sampling(max_tokens=max_tokens))


def python_reward(code, **settings):
    return {"kind": "python", "code": code, **settings}


async def play(
    replies, *, row=None, size=None, sampler=None, secrets=None, notices=None, prepare=None, **spec
):
    """The rollouts of one group, played and scored. By default there is one for each reply."""
    spec = parse(EnvironmentSpec, {"prompt": {"user": "hello"}, **spec})
    spec = prepare(spec) if prepare else spec
    tasks = Tasks("tasks", [row or {}], spec)

    async def notify(notice):
        if notices is not None:
            notices.append(notice)

    async with open_mixture([Source("test", spec, tasks, secrets=secrets or {})], notify) as mixture:
        round_ = Round(sampler or scripted_sampler(replies), size or len(replies), step=3, total_steps=9)
        return (await mixture.members[0].runner.play(tasks, 0, round_, seed=0)).rollouts
