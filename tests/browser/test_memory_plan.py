import pytest
from playwright.sync_api import expect

from tests.support.real_shapes import real_config

pytestmark = pytest.mark.full


def test_the_plan_follows_the_form(page, instance, tmp_path):
    real_config("Llama-3.1-8B").save_pretrained(tmp_path)
    page.goto(f"/runs/new/?environment={instance.create_environment()}&config.model={tmp_path}")
    plan = page.locator("#memory-plan")
    expect(plan).to_contain_text("The plan is", timeout=120_000)
    plan.get_by_text("What the plan counts").click()
    expect(plan).to_contain_text("sequences of up to 768")
    page.locator('[name="config.sampling.max_tokens"]').fill("1000")
    page.keyboard.press("Tab")
    expect(plan.get_by_text("sequences of up to 1,512")).to_be_visible()
    page.locator('[name="config.model"]').fill(f"{tmp_path}/absent")
    page.keyboard.press("Tab")
    expect(plan).to_contain_text("was not found", timeout=120_000)
