import csv
import re

import pytest
from playwright.sync_api import expect


@pytest.mark.full
def test_from_a_search_to_the_tokens_of_a_real_run(page, instance, tiny_model):
    run = instance.launch(instance.create_environment("inspected"), tiny_model, steps=2)
    assert instance.wait_for(run)["status"] == "succeeded"

    page.goto(f"/runs/{run}/rollouts/")
    page.get_by_role("link", name="Search").click()
    page.wait_for_url("**/search/")  # Until its script has loaded, which leaves empty fields out of the URL.
    page.get_by_label("Regular expression").fill(".*")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"/search/\?pattern=[^&]+$"))
    expect(page.locator("#verdict")).to_contain_text("16 of 16 training rollouts match")
    page.locator("#share-chart .plot").press("Enter")
    expect(page).to_have_url(re.compile("step_min=2&step_max=2"))
    expect(page.locator(".matches tbody tr")).to_have_count(8)

    page.get_by_text("Export", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["2"] * 8

    page.get_by_title("Its group, side by side").first.click()
    expect(page.locator(".sibling")).to_have_count(4)
    page.locator(".sibling footer a").first.click()
    expect(page.locator("#tokens")).to_contain_text("<|im_start|>user\nname a colour")
    expect(page.locator("#token-facts")).to_contain_text("Logprob")
    page.locator("#tokens").press("Home")
    expect(page.locator("#token-facts")).to_contain_text("Not sampled")
    page.get_by_text("Loss mask").click()
    expect(page.locator("[data-for=mask]")).to_be_visible()

    page.go_back()
    page.get_by_role("link", name="Follow this task").click()
    expect(page.locator("#task-chart")).to_have_attribute("data-points", "1")
