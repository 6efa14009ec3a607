import pytest
from playwright.sync_api import expect

from tests.support.instance import VOWELS

BREAKS = "def reward(completion):\n    return len(completion) / 0\n"


@pytest.mark.full
def test_a_run_is_given_a_repaired_reward_and_then_more_steps(page, instance, tiny_model):
    def rewards(code):
        return {"rewards": [{"kind": "python", "name": "vowels", "code": code}]}

    environment = instance.create_environment(**rewards(BREAKS))
    run = instance.launch(environment, tiny_model, steps=6, max_staleness=0)
    failed_at = instance.wait_for(run, "failed", seconds=600)["step"]
    instance.api.patch(f"environments/{environment}/", json=rewards(VOWELS)).raise_for_status()
    page.goto(f"/runs/{run}/")
    page.get_by_role("button", name="Resume with revision 2").click()
    expect(page.locator("#changes")).to_contain_text("revision 1 → 2")
    instance.wait_for(run, "succeeded", seconds=600)

    page.get_by_role("button", name="Train further").click()
    page.get_by_label("Steps", exact=True).fill("8")
    page.get_by_label("Learning rate").fill("0.001")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#changes")).to_contain_text("steps: 6 → 8")
    instance.wait_for(run, "succeeded", seconds=600)
    expect(page.locator("#progress-text")).to_have_text("Step 8 of 8")
    expect(page.locator("#reward-chart")).to_have_attribute("data-marks", f"{failed_at} 6")
    steps = instance.results(f"runs/{run}/metrics/")
    assert [each["learning_rate"] for each in steps] == 6 * [3e-5] + 2 * [0.001]
    assert all(each["grad_norm"] for each in steps[failed_at:])
