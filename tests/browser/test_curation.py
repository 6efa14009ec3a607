"""From a run that earns nothing to a supervised one, by its links."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.stronger_model import KEY, stronger_model

ROWS = [{"question": f"{a} + 2", "answer": str(a + 2000)} for a in range(8)]


@pytest.mark.full
def test_flat_groups_lead_to_demonstrations_and_a_warm_start(instance, page, tiny_model):
    environment = instance.create_environment(
        "sums",
        dataset=instance.upload(ROWS[:6]),
        eval_dataset=instance.upload(ROWS[6:], "held-out"),
        prompt={"user": "{{ question }}"},
        rewards=[{"kind": "exact_match"}],
        secrets={"KEY": KEY},
    )
    run = instance.launch(environment, tiny_model, steps=20, max_flat_steps=8)
    instance.wait_for(run, "failed", seconds=300)
    page.goto(f"/runs/{run}/")
    page.click("#pass-rates")
    expect(page.locator("#never")).to_have_text("6")
    page.get_by_role("link", name="Task", exact=True).click()
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Task")
    page.get_by_label("Lowest pass rate").fill("0")
    page.get_by_role("button", name="Make the dataset").click()
    expect(page.get_by_role("status")).to_contain_text("sums, revision 2, trains on it")

    page.goto(f"/runs/{run}/")
    page.click("#remedy-stronger_model")
    with stronger_model() as model:
        model.reply = lambda request: {"content": str(int(request["messages"][-1]["content"][0]) % 5 + 2000)}
        for label, text in {"URL": model.url, "Model": "strong", "Secret with its key": "KEY"}.items():
            page.get_by_label(label, exact=True).fill(text)
        page.get_by_role("button", name="Start").click()
        launch = page.get_by_role("link", name="Launch a warm start on it")
        expect(launch).to_be_visible(timeout=120_000)
    expect(page.locator("#job")).to_contain_text("5 of 6")
    launch.click()
    page.locator("[name='config.epochs']").fill("9.6")
    page.locator("[name='config.optimizer.learning_rate']").fill("0.01")
    page.get_by_role("button", name="Launch run").click()
    expect(page).to_have_url(re.compile(r"/runs/\d+/$"))
    instance.wait_for(int(page.url.split("/")[-2]), "succeeded", seconds=300)
    expect(page.locator("#is-learning")).to_contain_text("On its demonstrations")
    expect(page.locator("#is-correct")).to_contain_text("Nothing amiss")
