"""From a file, through a reward that can be gamed, to a repaired model in the playground."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PATIENT, field, follow, press, write_code

COLOURS = ["red", "green", "blue"]
# As a spreadsheet saves it in much of Europe.
TABLE = "Colours\r\n\r\n Text ;label\r\n" + "".join(
    f"name a colour {n};{COLOURS[n % 3]}\r\n" for n in range(30)
)
GAMEABLE = """\
def reward(completion, task):
    print("graded", task["label"])
    return (task["label"] in completion) + sum(c in "aeiou" for c in completion) / 1000
"""
REPAIRED = """\
def reward(completion, task):
    return (completion == task["label"]) - sum(c in "aeiou" for c in completion) / 1000
"""


def prepare_data(page, model):
    page.goto("/datasets/new/")
    file = {"name": "day.csv", "mimeType": "text/csv", "buffer": TABLE.encode("utf-8-sig")}
    field(page, "File").set_input_files(file)
    press(page, "Upload")
    follow(page, "Split off a held-out set")
    page.locator("[name=size]").fill("6")
    press(page, "Split")
    follow(page, "Create an environment")
    page.locator("#name").fill("day")
    page.locator("[name='prompt.user']").fill("{{ text }}")
    write_code(page, GAMEABLE)
    press(page, "Create environment")
    page.wait_for_url(re.compile(r"/environments/\d+/$"))
    environment = page.url
    follow(page, "Preview prompts")
    field(page, "Model").fill(str(model))
    press(page, "Preview")
    expect(page.locator("details[open] pre")).to_contain_text("<|im_start|>user", timeout=PATIENT)
    page.goto(environment)


def try_the_reward(page):
    environment = page.url
    follow(page, "Reward bench")
    field(page, "Answer").fill("red green blue")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#trial")).to_contain_text("This reward can be gamed", timeout=PATIENT)
    expect(page.locator("#trial")).to_contain_text("graded")
    page.goto(environment)


def launch_after_a_preflight(page, model):
    follow(page, "Launch a run")
    settings = {"Model": model, "Steps": 4, "Groups per step": 2, "Max tokens": 6, "Learning rate": 0.01}
    for label, value in settings.items():
        field(page, label).fill(str(value))
    press(page, "Preflight")
    expect(page.locator("#repeat")).to_be_visible(timeout=PATIENT)
    expect(page.locator("#check-logprobs .status")).to_have_text("passed")
    page.locator("#launch").click()
    expect(page.locator("#status")).to_have_text("succeeded", timeout=PATIENT)
    expect(page.locator("#health h2")).to_contain_text(["Is it moving?", "Is it learning?", "Is it correct?"])
    expect(page.locator("#ledger")).to_contain_text("76")  # Four steps of 16, and two evaluations of 6.
    return int(page.url.split("/")[-2])


def inspect(page, instance, run):
    plot = page.locator("#reward-chart .plot")
    expect(page.locator("#reward-chart")).to_have_attribute("data-points", "4")
    plot.press("Home")
    plot.press("Enter")
    expect(page).to_have_url(re.compile(r"step=1$"))
    page.locator("a[href^='/groups/']").first.click()
    expect(page.locator(".sibling")).to_have_count(8)
    page.locator(".sibling footer a").first.click()
    expect(page.locator("#tokens")).to_contain_text("colour")

    page.goto(f"/runs/{run}/rollouts/")
    page.get_by_role("link", name=re.compile("^Search")).first.click()
    field(page, "Regular expression").fill("[aeiou]")
    page.keyboard.press("Enter")
    expect(page.locator("#share-chart canvas")).to_be_visible()
    page.locator("summary", has_text="Export").click()
    with page.expect_download() as download:
        follow(page, "CSV")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        exported = {int(row["id"]) for row in csv.DictReader(file)}
    assert (
        exported
        == {each["id"] for each in instance.results(f"runs/{run}/rollouts/", pattern="[aeiou]")}
        != set()
    )


def repair(page, run):
    page.goto(f"/runs/{run}/")
    follow(page, "Rescore")
    follow(page, "Edit the rewards")
    write_code(page, REPAIRED)
    press(page, "Save and rescore")
    press(page, "Rescore")
    expect(page.locator("#rescore:not([hx-get])")).to_be_visible(timeout=PATIENT)
    expect(page.locator("#change-flipped")).to_have_text(re.compile(r"Flipped\s+[1-9]"))
    follow(page, "Fork from step 4")
    press(page, "Launch fork")
    expect(page.locator("#lineage")).to_contain_text("Forked from")
    expect(page.locator("#status")).to_have_text("succeeded", timeout=PATIENT)
    expect(page.locator("#evaluations tbody")).to_contain_text("Step 4 of")
    fork = page.url
    follow(page, "Compare with its parent")
    expect(page.locator("main")).to_contain_text('(completion == task["label"])')
    expect(page.locator("main")).to_contain_text("Task by task")
    page.goto(fork)


def chat(page):
    follow(page, "Checkpoints")
    follow(page, "Playground")
    press(page, "Serve it")
    expect(page.locator("#send")).to_be_enabled(timeout=PATIENT)
    expect(field(page, "Message")).to_have_value(re.compile("name a colour"))
    press(page, "Send to both")
    expect(page.locator(".turn[data-role=assistant]")).to_have_count(2, timeout=PATIENT)
    press(page, "Stop serving")
    expect(page.get_by_role("button", name="Serve it")).to_be_visible()


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_working_day(page, instance, tiny_model):
    prepare_data(page, tiny_model)
    try_the_reward(page)
    run = launch_after_a_preflight(page, tiny_model)
    inspect(page, instance, run)
    repair(page, run)
    chat(page)
