from dataclasses import replace
from datetime import timedelta

import pytest

from webapp.environments.models import ConnectionTest
from webapp.environments.services import draft_of, revise_environment, start_connection_test
from webapp.execution.secrets import redactor_of
from webapp.execution.supervisor import supervise
from webapp.execution.sweeper import sweep

TELLS_SECRETS = """
import asyncio, contextlib, sys, time
from rollouts.providers.single_turn import SingleTurn, SingleTurnConfig

@contextlib.asynccontextmanager
async def opened(self, resources):
    told = " ".join(value for _, value in sorted(resources.secrets.items()))
    print("logged", told[:5], end="", flush=True)
    print(told[5:])
    await resources.notify(f"noticed {told}")

    class Telling(SingleTurn):
        async def check(self):
            CHECK

    yield Telling()

SingleTurnConfig.open = opened
"""
REDACTED = "[secret STORED] [secret TYPED]"


@pytest.fixture
def tested(tiny_run, patch_jobs):
    """Runs a test of a provider whose `check` is the given line, with one stored and one unsaved secret."""
    environment, user = tiny_run.first.revision.environment, tiny_run.created_by
    draft = draft_of(environment)
    revise_environment(environment, replace(draft, secrets={"STORED": "open sesame"}), user=user)

    def tested(check):
        patch_jobs(TELLS_SECRETS.replace("CHECK", check))
        unsaved = replace(draft, secrets={"TYPED": "abracadabra"})
        test = start_connection_test(unsaved, environment=environment, user=user)
        supervise(ConnectionTest, test.pk)
        test.refresh_from_db()
        return test

    return tested


def test_it_reports_without_torch_and_without_secrets(tested):
    test = tested("return f\"{told}, torch: {'torch' in sys.modules}\"")
    assert (test.status, test.notices, test.sealed_secrets) == ("succeeded", [f"noticed {REDACTED}"], {})
    assert test.result == {
        "check": f"{REDACTED}, torch: False",
        "tasks": 2,
        "held_out_tasks": 0,
        "first_prompt": [{"role": "user", "content": "red"}],
    }
    assert (test.folder / "attempt-1.log").read_text() == f"logged {REDACTED}\n"
    assert test.environment.secret_names == ["STORED"]

    ConnectionTest.objects.update(created_at=test.created_at - timedelta(days=2))
    sweep()
    assert not ConnectionTest.objects.exists() and not test.folder.exists()


def test_a_failure_has_its_cause_without_secrets(tested):
    test = tested("raise LookupError(told)")
    assert test.status == "failed" and test.error.startswith(f"LookupError: {REDACTED}\n")
    assert "sesame" not in test.error + (test.folder / "attempt-1.log").read_text()


def test_one_that_blocks_is_ended_at_its_deadline(tested, monkeypatch):
    monkeypatch.setattr(ConnectionTest, "deadline_seconds", 1)
    test = tested("time.sleep(600)")
    assert (test.status, test.error) == ("failed", "It had not finished after 1 seconds, and was ended.")


def test_environments_may_have_different_values_under_one_name():
    redact = redactor_of([{"KEY": "first value"}, {"KEY": "second value"}])
    assert redact("first value, second value") == "[secret KEY], [secret KEY (2)]"
