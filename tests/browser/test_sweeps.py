import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.instance import VOWELS

pytestmark = pytest.mark.full
RATE = "optimizer.learning_rate"


def test_typed_work_survives_the_form_and_becomes_a_sweep(page, instance):
    instance.create_environment("swept")
    page.goto("/runs/new/")
    model, launch = page.get_by_label("Model", exact=True), page.get_by_role("button", name="Launch 4 runs")
    model.fill("/no/such/model")
    page.locator("summary", has_text="Sweep").click()
    page.get_by_label("Seeds").fill("0, 1")
    page.get_by_role("button", name="Vary a setting").click()
    page.get_by_label("Setting", exact=True).select_option(RATE)
    page.get_by_label("Values").fill("1e-5, 3e-5")
    page.get_by_role("link", name="Quick trial").click()
    expect(page.get_by_text("What you had typed stays")).to_be_visible()
    page.get_by_role("link", name="Evaluate", exact=True).click()
    expect(page.get_by_role("heading", name="Evaluate a model")).to_be_visible()
    page.get_by_role("link", name="Train", exact=True).click()
    expect(page.get_by_role("heading", name="Launch a run")).to_be_visible()
    page.get_by_role("button", name="Edit as YAML").click()
    page.get_by_role("button", name="Back to the form").click()
    expect(model).to_have_value("/no/such/model")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("3")
    launch.click()

    page.wait_for_url(re.compile(r"/runs/sweeps/\d+/"))
    page.once("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Stop all").click()
    expect(page.locator("#stop-all")).to_have_count(0, timeout=90_000)
    sweep = instance.results("sweeps/")[0]
    for at, run in enumerate(each["id"] for each in sweep["runs"]):
        instance.query("UPDATE runs_run SET status = 'succeeded', step = 3 WHERE id = %s RETURNING id", run)
        instance.query(
            "INSERT INTO runs_step (run_id, attempt, step, metrics, fates, superseded, created_at) "
            "SELECT %s, 1, step, %s, '{}', false, now() FROM generate_series(1, 3) step RETURNING id",
            *(run, json.dumps({"reward_mean": at / 10})),
        )
    page.reload()
    legend = page.locator('[data-metric="reward_mean"] .legend')
    expect(legend).to_contain_text("learning_rate=3e-050.200± 0.141, n=2")
    expect(page.locator(".variants tbody tr").first).to_contain_text("0.100 ± 0.141")
    page.get_by_label("Chart learning_rate=3e-05").uncheck()
    expect(legend).not_to_contain_text("3e-05")
    page.get_by_role("link", name="Sweeps").click()
    expect(page.get_by_text("4 succeeded")).to_be_visible()


def test_a_run_whose_reward_raises_leads_to_the_fix(page, instance, tiny_model):
    rewards = [
        {"kind": "python", "name": "vowels", "code": "def reward(completion):\n    raise KeyError(1)\n"}
    ]
    run = instance.launch(
        instance.create_environment("raising", rewards=rewards), tiny_model, steps=4, max_flat_steps=2
    )
    page.goto(f"/runs/{run}/")
    page.get_by_role("link", name="Fix the reward").click(timeout=180_000)
    expect(page.locator(".banner pre")).to_contain_text("KeyError")
    page.locator(".code-editor:visible textarea").focus()
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(VOWELS)
    page.get_by_label("An answer that you type").check()
    page.get_by_label("Answer", exact=True).fill("aeiou")
    page.get_by_role("button", name="Save revision").click()
    expect(page.get_by_text("Saved as revision 2.")).to_be_visible()
    expect(page.get_by_label("Answer", exact=True)).to_have_value("aeiou")
    page.get_by_role("link", name="Back to the run").click()
    page.get_by_role("button", name="Resume with the fix").click()
    expect(page.locator("#next-step")).to_be_hidden()
    ended = instance.wait_for(run, seconds=180)
    assert (ended["status"], ended["revision"]) == ("succeeded", 2)
