"""Reads an agent's answer: a score for the model, or a fault that must not become one."""

import json
from contextlib import suppress
from typing import Any

from rollouts.errors import InfrastructureError
from rollouts.gateway.access import Access
from rollouts.policy import answering_exchange, exchanges_of
from rollouts.providers.agent_ending import raise_if_refused, stop_reason_of
from rollouts.redaction import shortened
from rollouts.types import Outcome, Row, StopReason

MODELS_FAULTS = ("agent_timeout", "agent_command_not_allowed")
# After one of these a 0 is a placeholder, even from a server that forgets to mask it.
NO_VERDICT = (
    *("transport_", "provider_", "session_lost", "session_expired", "judge_failed", "verifier_error"),
    *("agent_request_failed", "cancelled", "kill_shaped", "shutdown"),
)
OVERFLOW_WORDINGS = ("context_length_exceeded", "prompt is too long")
MAX_INFO_CHARS = 2000


def outcome_of(status: int, text: str, request: Row, access: Access) -> Outcome:
    raise_if_refused(access)  # First, since it is the cause of whatever Gym answered.
    context_full = access.context_full
    if status == 500 and context_full and any(wording in text for wording in OVERFLOW_WORDINGS):
        # The agent crashed on the refusal, so nothing was verified. Gym itself scores an overflow 0.
        return Outcome([], "context_full", reward=0.0)
    if status != 200:
        raise InfrastructureError(
            f"NeMo Gym's agent answered with {status}.\n{shortened(text, MAX_INFO_CHARS)}"
        )
    result = _result(text)
    kind = str(result.get("failure_kind") or result.get("_ng_failure_class") or "")
    if _is_void(result, kind, context_full=context_full):
        reason = result.get("failure_reason") or result.get("_ng_failure_judge_error") or ""
        headline = f"NeMo Gym gave no valid score ({kind or 'mask_sample'})."
        raise InfrastructureError(f"{headline}\n{shortened(str(reason), MAX_INFO_CHARS)}".strip())
    return Outcome([], _stop_reason(kind, access), _info(result, request), float(result["reward"]))


def _result(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        match json.loads(text, parse_constant=lambda _: None):
            case {"reward": int() | float()} as result:
                return dict(result)
    raise InfrastructureError(
        f"NeMo Gym's agent answered without a reward.\n{shortened(text, MAX_INFO_CHARS)}"
    )


def _is_void(result: dict[str, Any], kind: str, *, context_full: bool) -> bool:
    # Gym masks these too, but a model that lost nothing by them would learn to stall or to ramble.
    if kind in MODELS_FAULTS or (context_full and kind == "agent_run_error"):
        return False
    older = result.get("instance_config")
    masked = result.get("mask_sample") or (isinstance(older, dict) and older.get("mask_sample"))
    return bool(
        masked or result.get("_ng_failure_class") or (kind.startswith(NO_VERDICT) and result["reward"] == 0)
    )


def _stop_reason(kind: str, access: Access) -> StopReason:
    answer = answering_exchange(exchanges_of(access.policy))
    reason = stop_reason_of(
        access, answer, timed_out=kind == "agent_timeout", ending="of NeMo Gym gave its verdict"
    )
    return "max_turns" if reason in ("stop", "length") and answer and answer.reply.tool_calls else reason


def _info(result: dict[str, Any], request: Row) -> dict[str, Any]:
    """What the verifier added to the row, less transcripts: the gateway has a better one."""
    known = {*request, "reward", "response", "ng_trajectory"}
    added = {key: value for key, value in result.items() if key not in known and value is not None}
    return {key: value for key, value in added.items() if len(json.dumps(value)) <= MAX_INFO_CHARS}
