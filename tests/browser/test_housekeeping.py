"""Shaping the table of runs, acting on ticked runs, and getting the space back."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import field, follow, press
from tests.support.waiting import wait_until


@pytest.mark.full
def test_runs_are_sorted_tagged_archived_and_deleted(page, instance):
    environment, runs = instance.create_environment("tidying"), []
    for name, seed in (("tidy low", 1), ("tidy high", 9), ("tidy middle", 5)):
        runs.append(instance.launch(environment, "no/such-model", name, seed=seed))
        instance.api.post(f"runs/{runs[-1]}/stop/")
    for run in runs:
        instance.wait_for(run)
    names = page.locator("#runs td.name > a")

    page.goto(f"/?environment={environment}")
    follow(page, "+ Settings that differ")
    follow(page, "seed")
    expect(names).to_have_text(["tidy high", "tidy middle", "tidy low"])
    field(page, "Add a filter").fill("seed > 2")
    press(page, "Search")
    expect(names).to_have_text(["tidy high", "tidy middle"])
    view = page.url
    assert "sort=-config.seed" in view and "status=" not in view

    expect(page.get_by_role("button", name="Delete…")).to_be_disabled()
    field(page, "Tick every run shown").check()
    press(page, "Tag…")
    field(page, "Add tags").fill("junk, <b>")
    press(page, "Save")
    expect(page).to_have_url(view)
    expect(page.locator("#runs .tags a")).to_have_text(["junk", "<b>"] * 2)
    page.locator(f"#choose-{runs[1]}").check()
    press(page, "Archive")
    expect(names).to_have_text(["tidy middle"])

    page.goto(f"/runs/{runs[0]}/")
    page.get_by_text("Manage", exact=True).click()
    follow(page, "Rename, tag or add notes")
    field(page, "Notes").fill("Kept for the paper.")
    press(page, "Save")
    expect(page.locator(".labels")).to_have_text("Kept for the paper.")

    page.goto("/storage/")
    page.locator("[name=run]").first.check()
    press(page, "Free space…")
    expect(page.get_by_role("heading", name="Free space in 1 run")).to_be_visible()

    page.goto(f"/records/delete/?environment={environment}")
    expect(page.get_by_role("button", name="Delete for good")).to_be_disabled()
    follow(page, "Add what depends on it to the list")
    press(page, "Delete for good")
    expect(page.get_by_text(re.compile("^Deleted 4 records"))).to_be_visible()
    left = f"SELECT 1 FROM environments_environment WHERE id = {environment}"
    wait_until(lambda: not instance.query(left), 60, "the environment has not been purged")
    assert not any((instance.home / "runs" / str(run)).exists() for run in runs)
