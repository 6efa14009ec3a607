"""From RL to a supervised run and back, in pages."""

import pytest

from tests.webapp.pages.html_forms import fields_of
from webapp.execution.postgres import admission
from webapp.runs.models import Checkpoint, Evaluation, Run


@pytest.fixture
def launch(api, definition):
    prompt = {"user": "{{ text }}", "assistant": "{{ label }}"}
    environment = api.create("environments/", **{**definition, "prompt": prompt})["id"]

    def launched(**config):
        run = api.create("runs/", name="A run", environment=environment, config={"model": "m", **config})
        return Run.objects.get(pk=run["id"])

    return launched


def test_one_click_forks_the_best_checkpoint_with_settings_for_rl(browser, launch):
    optimizer = {"learning_rate": 6e-4, "schedule": "cosine"}
    run = launch(loss={"name": "sft"}, epochs=3, groups_per_step=2, optimizer=optimizer, lora={"rank": 4})
    path = f"/runs/{run.pk}/continue-with-rl/"
    assert "no checkpoint yet" in browser.post(path, follow=True).text
    for step, reward in enumerate([0.1, 0.7, 0.4], 1):
        Checkpoint.objects.create(run=run, attempt=1, step=step, relative_path=f"saved/{step}", size_bytes=1)
        Evaluation.objects.create(run=run, attempt=1, step=step, tasks=1, reward_mean=reward)
        run.groups.create(attempt=1, version=0, status="trained", step=step, draw=step - 1)
    assert f'action="{path}" data-once>' in browser.get(f"/runs/{run.pk}/").text

    address, fork = browser.post(path).url, Run.objects.latest("id")
    config = fork.parsed_config()
    assert address == f"/runs/{fork.pk}/" and run.checkpoints.get(forks__run=fork).step == 2
    assert (config.loss.name, config.group_size, config.steps, config.lora.rank) == ("dppo", 8, 40, 4)
    assert (config.optimizer.learning_rate, config.optimizer.schedule) == (2e-4, "constant")
    assert [ticket.draw for ticket in admission.admit(fork, 2, 0)] == [0, 1]
    assert "Continue with RL" not in browser.get(address).text
    assert "no supervised one" in browser.post(f"{address}continue-with-rl/", follow=True).text


def test_an_address_fills_the_form_with_a_supervised_run_that_can_be_launched(browser, launch):
    rl = {"loss": {"name": "grpo", "kl_beta": 0.1}, "flat_groups": "refill", "advantage": {"credit": "turn"}}
    run = launch(steps=7, lora={"rank": 4}, **rl)
    fields = fields_of(browser.get(f"/runs/new/?clone={run.pk}&config.loss.name=sft"))
    assert browser.post("/runs/new/", fields).status_code == 302
    config = Run.objects.latest("id").parsed_config()
    assert (config.loss.name, config.steps, config.lora.rank) == ("sft", 7, 4)
