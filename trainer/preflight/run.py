"""A short trial of a run, by the real loop, that says what would go wrong before hours are spent.

The cheap checks come first, before any weights are downloaded. An error becomes the failure of the check that it
belongs to, and the checks that needed that one are skipped.
"""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, cast

import torch

from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange
from rollouts.chat.template import TemplateRefusal
from rollouts.chat.tool_calls import Tools
from rollouts.collection.faults import TooManyFaults
from rollouts.collection.mixture import Source
from rollouts.engines.torch_engine import TorchEngine
from rollouts.errors import CoppiceError, OutOfMemory
from rollouts.modeling.files import model_folder
from rollouts.modeling.loading import context_length_of
from rollouts.policy import Policy, exchanges_of
from rollouts.providers.base import Provider
from rollouts.providers.external.provider import ONLY_IN_A_RUN, ExternalConfig
from rollouts.redaction import Redactor
from rollouts.rewards.probes import probe_rewards
from rollouts.rewards.scorer import open_scorer
from rollouts.types import Group, Outcome, Task
from trainer.algorithm.batch import Sample
from trainer.config import RunConfig
from trainer.jobs.assembly import load_chat
from trainer.jobs.training import TrainingJob, open_training
from trainer.loop import Training
from trainer.memory.needs import Workload
from trainer.metrics.summaries import peak_memory_mb
from trainer.preflight.costs import (
    check_logprobs,
    check_memory,
    check_plan,
    check_time,
    memory_advice,
    memory_room,
    plan_here,
)
from trainer.preflight.groups import check_environment, check_rewards
from trainer.preflight.report import TITLES, Check, Problem, counted, failure, judged
from trainer.preflight.short_run import STEPS, trial_of
from trainer.preflight.template import check_template, dataset_prompts, image_tokens_in
from trainer.preflight.tools import check_tools
from trainer.sampling.collection import Colocated
from trainer.store.memory import MemoryStore

Show = Callable[[str, list[Check], list[str]], Awaitable[None]]
"""Is given the phase, the checks and the notices whenever one of them changes."""
PROBE_SECONDS = 20
FAILURES = {
    "model": ("It could not be used.", "Check `model`, and the settings that the error names."),
    "environment": ("It could not be played.", "Edit the environment, and try its connection test."),
    "template": (
        "A prompt could not be rendered.",
        "Edit the environment's prompt, or choose another model.",
    ),
    "rewards": ("The rewards could not be used.", "Edit the environment's rewards."),
}


async def preflight(
    config: RunConfig, sources: Sequence[Source], scratch: Path, show: Show | None = None
) -> list[Check]:
    """`scratch` holds the weights that an engine with its own copy is sent. The caller removes it."""
    return await _Trial(config, sources, scratch, show).run()


class _Progress(MemoryStore):
    def __init__(self, groups: int, show: Show | None) -> None:
        super().__init__()
        self.checks = {name: Check(name) for name in TITLES}
        self.groups: list[Group] = []
        self.plan: dict[str, Any] | None = None
        self._expected, self._show = groups, show

    async def finish(self, group: Group) -> None:
        await super().finish(group)
        self.groups.append(group)
        await self.set_phase(f"Playing and training: {len(self.groups)} of {self._expected} groups")

    async def set_phase(self, phase: str) -> None:
        self.phase = phase
        await self.report()

    async def report(self, *checks: Check) -> None:
        self.checks |= {check.name: check for check in checks}
        if self.plan:  # Whatever becomes of the measurement.
            self.checks["memory"].figures["plan"] = self.plan
        if self._show:
            await self._show(self.phase, list(self.checks.values()), self.notices)


class _Watched(Provider):
    """Keeps each episode's exchanges, which alone say what tools were offered."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.episodes: list[list[Exchange]] = []
        self.errors: list[Exception] = []

    @property
    def opening_tools(self) -> Tools:
        return next((episode[0].tools for episode in self.episodes if episode), [])

    async def play(self, task: Task, policy: Policy) -> Outcome:
        try:
            return await self._provider.play(task, policy)
        except Exception as error:
            self.errors.append(error)
            raise
        finally:
            self.episodes.append(exchanges_of(policy))


class _Trial:
    def __init__(
        self, config: RunConfig, sources: Sequence[Source], scratch: Path, show: Show | None
    ) -> None:
        self._config, self._trial, self._sources, self._scratch = config, trial_of(config), sources, scratch
        self._store = _Progress(STEPS * self._trial.groups_per_step, show)
        self._redactors = [Redactor(source.secrets) for source in sources]
        self._failed: dict[str, Check] = {}
        self._probed: list[Problem] = []
        is_external = any(isinstance(source.spec.provider, ExternalConfig) for source in sources)
        self._awaits_agent = is_external and config.loss.samples_rollouts

    async def run(self) -> list[Check]:
        store, chat = self._store, None
        async with self._checking("model"):
            await store.set_phase("Planning memory")
            store.plan = await asyncio.to_thread(plan_here, self._config)
            await store.report(check_plan(self._config, store.plan))
            folder = await asyncio.to_thread(model_folder, self._config.model, weights=False)
            context = await asyncio.to_thread(context_length_of, folder)
            context = min(context, self._config.engine.context_length or context)
            chat = await load_chat(folder, self._config)
        async with self._checking("rewards"):
            await self._load_rewards()
        if chat:
            async with self._checking("template"):
                await self._check_datasets(chat, context)
        if not any(check.verdict == "failed" for check in store.checks.values()):
            async with self._checking("rewards"):
                await self._probe_rewards()
            if not self._awaits_agent:
                async with self._checking("environment"), AsyncExitStack() as stack:
                    await self._train(stack)
        first = next((TITLES[name] for name, each in store.checks.items() if each.verdict == "failed"), None)
        why = f"It needs the {first.lower()} check to pass." if first else "No reply was sampled."
        why = ONLY_IN_A_RUN if self._awaits_agent and not first else why
        unreached = (name for name, each in store.checks.items() if each.verdict in ("waiting", "running"))
        await store.report(*(Check(name, "skipped", why) for name in unreached))
        return list(store.checks.values())

    @asynccontextmanager
    async def _checking(self, name: str, blamed: str = "") -> AsyncIterator[None]:
        await self._store.report(running := Check(name, "running"))
        try:
            yield
        except Exception as error:
            await self._fail(blamed or name, error)
        if self._store.checks[name] is running:
            await self._store.report(Check(name))

    async def _fail(self, name: str, error: BaseException) -> None:
        error = _first_cause(error)
        text = str(error)
        if not isinstance(error, CoppiceError):
            text = f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
        for redact in self._redactors:  # Before it is shortened, which could leave half a secret.
            text = redact(text)
        if isinstance(error, torch.OutOfMemoryError | MemoryError | OutOfMemory):
            name, summary, advice = (
                "memory",
                "It does not fit.",
                memory_advice(self._config, self._store.plan),
            )
        else:
            name = "template" if isinstance(error, TemplateRefusal) else name
            summary, advice = FAILURES[name]
        self._failed[name] = judged(name, summary, [failure(text, advice)])
        await self._store.report(self._failed[name])

    async def _load_rewards(self) -> None:
        for source in self._sources:
            if self._config.loss.needs_rewards and not any(each.weight for each in source.spec.rewards):
                raise CoppiceError(f"Environment '{source.name}' has no reward with a weight other than 0.")
            async with open_scorer(source.spec.rewards, source.secrets):
                pass

    async def _probe_rewards(self) -> None:
        """Of single turns only: a made-up reply lacks what an agent's rewards read."""
        await self._store.set_phase("Probing the rewards")
        for source in self._sources:
            if (
                source.tasks
                and source.spec.provider.kind == "single_turn"
                and self._config.loss.needs_rewards
            ):
                report = await probe_rewards(source.spec, source.tasks, source.secrets, PROBE_SECONDS)
                if not report.probes:
                    await self._store.notify(report.summary)
                advice = f"Try the rewards of '{source.name}' on the reward bench."
                self._probed += [Problem("warning", each, advice) for each in report.warnings]

    async def _check_datasets(self, chat: ChatFormat, context: int) -> None:
        """A first look at the template, before any weights are loaded."""
        prompts = []
        for source, redact in zip(self._sources, self._redactors, strict=True):
            if source.tasks:
                await asyncio.to_thread(source.tasks.check)
                source.tasks.check_against(chat)
                prompts += await dataset_prompts(chat, source.tasks, [], redact)
        if prompts:
            await self._store.report(check_template(self._config, chat, context, prompts))
        if shown := image_tokens_in(prompts):  # The plan's usual prompt may be shorter than one image.
            work = Workload(max(map(len, prompts)), image_tokens=shown)
            self._store.plan = await asyncio.to_thread(plan_here, self._config, work)
            await self._store.report(check_plan(self._config, self._store.plan))

    async def _train(self, stack: AsyncExitStack) -> None:
        store, scratch = self._store, self._scratch
        job = TrainingJob(self._trial, self._sources, lambda step: scratch, scratch)
        try:
            training = await stack.enter_async_context(open_training(job, store))
        except Exception as error:
            # The steps are counted once the environments are open, and before the model is.
            return await self._fail("model" if store.total_steps else "environment", error)
        training.evaluates = False
        training.saver.saved_step = STEPS  # As if the last step had its checkpoint, so that none is written.
        evaluator = cast(Colocated, training.collection).evaluator
        members, sampler = evaluator.members, evaluator.sampler
        watched = [_Watched(member.runner.provider) for member in members]
        for member, provider in zip(members, watched, strict=True):
            member.runner.provider = provider
        is_vllm = not isinstance(sampler.engine, TorchEngine)
        await store.report(_loaded(training, is_vllm), Check("rewards", "running"))
        await self._take_steps(training, watched)

        tasks = sum(len(member.tasks) for member in members)
        held_out = [len(member.held_out or ()) for member in members]
        names = [member.name for member in members]
        for position in set(range(len(names))) - {group.environment for group in store.groups}:
            await store.notify(f"No group of '{names[position]}' was played, so its rewards were not tried.")
        episodes, prompts = [episode for provider in watched for episode in provider.episodes], []
        for member, provider, redact in zip(members, watched, self._redactors, strict=True):
            prompts += await dataset_prompts(sampler.chat, member.tasks, provider.opening_tools, redact)
        context = sampler.engine.context_length
        found = [
            check_environment(store.groups, tasks, sum(held_out)),
            check_template(self._config, sampler.chat, context, prompts, episodes),
            check_rewards(self._config, store.groups, names, self._probed),
        ]
        if any(episodes):
            found.append(await check_tools(sampler.chat, episodes))
        await store.report(*(check for check in found if check.name not in self._failed))
        if len(store.steps) == STEPS:
            async with self._checking("memory", blamed="model"):
                await self._measure(training, is_vllm, tasks, held_out)

    async def _take_steps(self, training: Training, watched: list[_Watched]) -> None:
        try:
            await training.run()
        except Exception as error:
            if len(self._store.steps) == STEPS:
                return  # The loop's complaint that nothing was scored, which the rewards' check makes too.
            cause = _first_cause(error)
            is_environments = any(cause in each.errors for each in watched) or isinstance(
                cause, TooManyFaults
            )
            await self._fail("environment" if is_environments else "model", cause)

    async def _measure(self, training: Training, is_vllm: bool, tasks: int, held_out: list[int]) -> None:
        steps, learner = [step.metrics for step in self._store.steps], training.learner
        gaps = [step["logprob_gap"] for step in steps if step["logprob_gap"] is not None]
        phases = dict(steps[-1]["phase_seconds"])
        # Flat steps skip the learner, which would hide its memory, its time and the gap.
        idle = STEPS - len(gaps) if self._config.loss.samples_rollouts else 0
        calls = [
            call for group in self._store.steps[-1].groups for each in group.rollouts for call in each.calls
        ]
        if idle and not calls:
            return
        tokens = sum(len(call.output_ids) for call in calls)
        for _ in range(idle):
            await self._store.set_phase("Measuring the learner")
            began = time.monotonic()
            samples = [Sample(call, index, 1.0, 1 / tokens) for index, call in enumerate(calls)]
            measured = await learner.compute_gradients(samples)
            await learner.update(0.0)
            phases["learning"] = time.monotonic() - began
            if steps[-1]["logprob_gap"] is None:  # Otherwise the weights have moved since these were sampled.
                gaps.append(measured["logprob_gap"])
        device = learner.models.policy.device
        peak = round(peak_memory_mb(device) * 2**20)
        await self._store.report(
            check_logprobs(self._config, gaps, is_vllm=is_vllm, bfloat16=learner.models.policy.bfloat16)
            if gaps
            else Check("logprobs", "skipped", "No reply was sampled."),
            check_memory(
                self._config, peak, memory_room(device), device.type, learner.token_budget, self._store.plan
            ),
            check_time(self._config, self._trial.groups_per_step, phases, tasks, held_out),
        )


def _loaded(training: Training, is_vllm: bool) -> Check:
    trained, device = (
        sum(each.numel() for each in training.learner.parameters),
        training.learner.models.policy.device,
    )
    engine = "vllm" if is_vllm else "torch"
    summary = (
        f"It loads on the {'GPU' if device.type == 'cuda' else 'CPU'}, with {counted(trained, 'parameter')} "
        f"to train. The {'vLLM' if is_vllm else 'torch'} engine samples."
    )
    return judged("model", summary, [], trained_parameters=trained, device=device.type, engine=engine)


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
