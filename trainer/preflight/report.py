"""What a preflight finds. The service reads this too, so it needs no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["waiting", "running", "passed", "warning", "failed", "skipped"]
TITLES = {
    "model": "Model",
    "environment": "Environment",
    "template": "Template",
    "tools": "Tool round trip",
    "rewards": "Rewards",
    "logprobs": "Logprob agreement",
    "memory": "Memory",
    "time": "Estimated time",
}
QUESTIONS = {
    "model": "Does it load, sample and take a step?",
    "environment": "Does it start, and do its rollouts finish?",
    "template": "Do the prompts render, and leave room for a reply?",
    "tools": "Is a tool call read back as it was written?",
    "rewards": "Do real rollouts of one task get different rewards?",
    "logprobs": "Do sampler and learner give a reply the same probability?",
    "memory": "Does a real step fit the device?",
    "time": "How long would the run take?",
}
SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Problem:
    verdict: Literal["warning", "failed"]
    problem: str
    advice: str
    """What to change."""
    detail: str = ""
    """A traceback or a program's output."""


@dataclass
class Check:
    name: str
    verdict: Verdict = "waiting"
    summary: str = ""
    findings: list[Problem] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    """What was measured. Its keys depend on the check."""


def judged(name: str, summary: str, findings: list[Problem], **figures: Any) -> Check:
    """A check with the verdict of its worst finding."""
    findings = sorted(findings, key=lambda finding: finding.verdict != "failed")
    return Check(name, findings[0].verdict if findings else "passed", summary, findings, figures)


def failure(error: str, advice: str) -> Problem:
    cause, _, detail = error.strip().partition("\n")
    return Problem("failed", excerpt(cause), advice, excerpt(detail.strip("\n")))


def excerpt(text: str, limit: int = SHOWN_CHARACTERS) -> str:
    """Keeps both ends, since a prompt's last tokens and a traceback's last line matter most."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-(limit // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
