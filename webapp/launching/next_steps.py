"""What to do about a job that has failed.

A job's error is text, also in the records of earlier releases, so its kind is told by its words. One that matches
nothing still gets the advice for its kind of job.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.urls import reverse

from webapp.jobs.models import Job, Status
from webapp.runs.models import Run
from webapp.runs.resuming import newer_revisions


class Link(NamedTuple):
    label: str
    url: str


@dataclass(frozen=True)
class NextStep:
    advice: str
    links: list[Link]
    revisions: list[int] = field(default_factory=list)
    """Those of a run's environments, if they were edited since and it can resume with them."""


class Cause(NamedTuple):
    pattern: str
    advice: str
    place: str = ""
    """Where it is mended: `bench`, `environment`, `settings`, `clone`, `storage` or `workers`."""


CAUSES = [
    Cause(r"No space left|[Dd]isk (is full|quota)", "Free some disk space.", "storage"),
    Cause(
        r"groups were all flat",
        "Equal rewards teach nothing. Check on the bench that the reward tells good replies from bad ones, "
        "or choose tasks that the model only sometimes solves.",
        "bench",
    ),
    Cause(r"\bReward '|reward component returned None", "Fix the reward on the bench, and save it.", "bench"),
    Cause(
        r"max_error_rate|No rollout could be scored|^Environment '|^Task \d+ |^Dataset '|[Ss]ecret",
        "Fix the environment, or the server that it calls.",
        "environment",
    ),
    Cause(
        r"(?i)out of memory|OutOfMemory|MemoryError|memory runs low",
        "It needs less memory or a larger device. In a run, set `gradient_checkpointing` or lower `token_budget`.",
        "settings",
    ),
    Cause(r"is not finite", "Training has diverged. Lower `optimizer.learning_rate`.", "settings"),
    Cause(r"No token was left", "Raise `sampling.max_tokens` or `max_trace_tokens`.", "settings"),
    Cause(r"has changed since step", "Put the model's original files back on the worker."),
    Cause(r"vLLM|engine\.", "Check the inference server, or set `engine.kind` to `torch`.", "settings"),
    Cause(
        r"(?i)^(the tokenizer of )?model '|^(lora|loss\.teacher)\b|chat.template",
        "Check the model's name, its chat template, and that the worker can reach its files. "
        "A gated model needs `HF_TOKEN` there.",
        "clone",
    ),
    Cause(
        r"Nothing moved for|had not finished after",
        "Something hung, or is very slow: often a tool or a server.",
    ),
    Cause(
        r"(?i)\bworker\b|database|^Its process|learner's leader|^Collector \d",
        "Check that the worker is up, and run `coppice doctor` on its machine.",
        "workers",
    ),
]
UNKNOWN = Cause(
    "", "Put right what the error names. If it names nothing, run `coppice doctor` on the worker."
)
AGAIN = {
    "preflight": "Then choose Check again, or Change settings.",
    "export": "Then export the checkpoint again.",
    "endpoint": "Then serve the checkpoint again.",
    "rescore": "Then rescore the run again.",
    "trial": "Then choose Try again.",
    "connectiontest": "Then test the connection again.",
    "hubimport": "Then import it again. A private or gated dataset needs `HF_TOKEN` on the worker.",
    "demonstrationjob": "Then choose Start another.",
}
"""By the name of the job's model."""


def cause_of(error: str) -> Cause:
    headline = error.strip().partition("\n")[0][:2000]
    return next((each for each in CAUSES if re.search(each.pattern, headline)), UNKNOWN)


def next_step(job: Job) -> NextStep | None:
    if job.status != Status.FAILED:
        return None
    cause = cause_of(job.error)
    if isinstance(job, Run):
        return _for_run(job, cause)
    again = AGAIN.get(str(job._meta.model_name), "Then try again.")
    return NextStep(f"{cause.advice} {again}", _links(cause.place))


def has_steps_left(run: Run) -> bool:
    """One that failed after saving its last step would train nothing with a fix."""
    return not (run.total_steps and run.checkpoints.filter(step__gte=run.total_steps).exists())


def _for_run(run: Run, cause: Cause) -> NextStep:
    played = list(run.environments.select_related("revision__environment"))
    clone = Link("Clone with changes", reverse("pages:launch", query={"clone": run.pk}))
    trains, links = run.kind == Run.Kind.TRAINING, _links(cause.place)
    if run.why_not_resumable:
        return NextStep(f"{cause.advice} This run cannot be resumed, so then clone it.", [clone, *links])
    if cause.place in ("bench", "environment"):
        resumes = trains and has_steps_left(run)
        named = [each for each in played if f"'{each.name}'" in run.error] or played
        for each in named:
            links.append(
                _mending(run, each.revision.environment_id, cause.place, each.name if played[1:] else "")
            )
        if any(each.revision_id != each.revision.environment.current_id for each in named):
            edited = "The environment has been edited since, and resuming unchanged would use it as it was."
            if resumes and (newer := newer_revisions(run)):
                return NextStep(edited, links, [revision.number for revision in newer])
            return NextStep(
                f"{edited} This run cannot go on with the new revision, but a clone takes it.",
                [clone, *links],
            )
        then = (
            "Then resume with the new revision, which is offered here." if resumes else "Then clone this run."
        )
        return NextStep(f"{cause.advice} {then}", links if resumes else [*links, clone])
    if cause.place == "clone":
        return NextStep(f"{cause.advice} Resume once it can, or clone the run with another model.", [clone])
    change = (
        Link("Change settings and resume", reverse("pages:run-further", args=[run.pk])) if trains else clone
    )
    if cause.place == "settings":
        return NextStep(cause.advice, [change, clone] if trains else [clone])
    return NextStep(f"{cause.advice} The run's log has more. Then choose Resume.", [*links, change])


def _mending(run: Run, environment: int, place: str, name: str) -> Link:
    of = f" of {name}" if name else ""
    if place == "environment":
        return Link(
            f"Edit {name or 'the environment'}", reverse("pages:environment-edit", args=[environment])
        )
    query: dict[str, Any] = {"run": run.pk} if run.step else {"run": run.pk, "source": "typed"}
    return Link(f"Fix the reward{of}", reverse("pages:bench", args=[environment], query=query))


def _links(place: str) -> list[Link]:
    labels = {"workers": "See the workers", "storage": "See what takes the space"}
    return [Link(labels[place], reverse(f"pages:{place}"))] if place in labels else []
