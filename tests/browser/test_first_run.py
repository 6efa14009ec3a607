import re
import zipfile

from playwright.sync_api import expect

from tests.browser.steps import PATIENT, field, follow, press, write_code
from tests.support.waiting import wait_until

TABLE = "text,label\n" + "".join(f"name a colour {number} <img src=x>,red\n" for number in range(6))
SLOW_VOWELS = """\
import time

def reward(completion):
    time.sleep(0.2)
    return sum(c in 'aeiou' for c in completion) / max(len(completion), 1)
"""
# Lets a test cut the real socket. While `window.cut` is set, new ones are closed as soon as they open.
WATCH_SOCKETS = """
window.sockets = [];
window.WebSocket = class extends WebSocket {
  constructor(url) {
    super(url);
    sockets.push(this);
    this.addEventListener("open", (event) => window.cut && (event.stopImmediatePropagation(), this.close()));
  }
};
"""


def points(page):
    return int(page.locator("#reward-chart").get_attribute("data-points") or 0)


def wait_for_points(page, count):
    wait_until(lambda: points(page) >= count, PATIENT / 1000, f"the chart has fewer than {count} points")


def create_environment(page):
    page.goto("/datasets/new/")
    field(page, "File").set_input_files(
        {"name": "colours.csv", "mimeType": "text/csv", "buffer": TABLE.encode()}
    )
    press(page, "Upload")
    expect(page.get_by_text("name a colour 5 <img src=x>")).to_be_visible()
    page.get_by_role("link", name="Create an environment").click()
    expect(page.locator("[data-columns-of=dataset] code")).to_have_text(["text", "label"])
    page.locator("#name").fill("colours")
    field(page, "Held-out dataset").select_option(label="colours (6 rows)")
    write_code(page, SLOW_VOWELS)
    press(page, "Create environment")


def launch(page, model):
    page.get_by_role("link", name="Launch a run").click()
    settings = {
        "Model": str(model),
        "Steps": "500",
        "Groups per step": "2",
        "Group size": "4",
        "Max tokens": "6",
    }
    for label, text in settings.items():
        field(page, label).fill(text)
    press(page, "Launch run")
    page.wait_for_url(re.compile(r"/runs/\d+/$"))
    return int(page.url.split("/")[-2])


def test_from_a_file_to_an_exported_model(page, instance, tiny_model):
    page.add_init_script(WATCH_SOCKETS)
    create_environment(page)
    run = launch(page, tiny_model)
    page.evaluate("window.neverReloaded = true")

    wait_for_points(page, 1)
    newest = page.locator(".sample").first
    first_sample = newest.get_attribute("data-step")
    wait_for_points(page, points(page) + 2)
    expect(newest).not_to_have_attribute("data-step", first_sample)
    expect(newest).to_contain_text("<img src=x>")
    expect(page.locator("#held-out-chart canvas")).to_be_visible()
    follow(page, "Metrics")
    expect(page.locator("[data-metric=components] .legend")).to_contain_text("python")
    expect(page.locator("#time-left")).to_contain_text(re.compile(r"\d"))

    page.evaluate("window.cut = true; sockets.at(-1).close()")
    expect(page.locator("#connection")).to_contain_text("Offline")
    missed = instance.wait_for(run, step=instance.get(f"runs/{run}/")["step"] + 3)["step"]
    assert points(page) < missed
    page.evaluate("window.cut = false")
    wait_for_points(page, missed)
    expect(page.locator("#connection")).to_have_text("Live")
    assert not page.evaluate("sockets.at(-1).url").endswith("after=0")

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Stop")
    expect(page.locator("#status")).to_have_text("stopped", timeout=PATIENT)
    assert points(page) == instance.get(f"runs/{run}/")["step"]

    follow(page, "Checkpoints")
    press(page, "Export merged")
    with page.expect_download(timeout=PATIENT) as download:
        page.get_by_role("link", name="Download merged").click(timeout=PATIENT)
    assert zipfile.is_zipfile(download.value.path())
    assert page.evaluate("window.neverReloaded")

    follow(page, "Overview")
    page.locator(".sample > a").first.click()
    expect(page.locator(".turn[data-role=user]")).to_contain_text("name a colour")
    expect(page.locator(".turn[data-role=assistant]")).to_be_visible()


def test_a_failure_shows_its_cause(page, instance, tmp_path):
    run = instance.launch(instance.create_environment(), tmp_path / "no-such-model")
    page.goto(f"/runs/{run}/")
    expect(page.locator("#cause")).to_contain_text("no-such-model", timeout=PATIENT)
    expect(page.locator("#status")).to_have_text("failed")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def test_rewards_are_added_switched_and_removed(page, instance):
    environment = instance.create_environment()
    page.goto(f"/environments/{environment}/edit/")
    press(page, "Add a reward")
    added = page.locator("#rewards [data-item]").last
    field(added, "Weight").fill("0.25")
    field(added, "Kind").select_option("regex")
    expect(added.locator(".code-editor:visible")).to_have_count(0)
    field(added, "Pattern").fill("red|blue")
    page.locator("#rewards [data-remove]").first.click()
    press(page, "Save revision")
    expect(page.get_by_text("Saved as revision 2")).to_be_visible()
    expect(page.get_by_role("heading", name=re.compile("^Reward"))).to_have_text(["Reward regex"])
    expect(page.get_by_text("Weight 0.25")).to_be_visible()


def test_an_environment_without_a_dataset_is_tried_before_it_is_saved(page, instance):
    instance.upload()
    page.goto("/environments/new/")
    page.locator("#name").fill("guessing")
    field(page, "Training dataset").select_option("")
    page.locator("[name='provider.kind']").select_option("guessing")
    press(page, "Add or replace a secret")
    field(page, "Variable").fill("GAME_KEY")
    field(page, "Value").fill("open sesame")
    press(page, "Test connection")
    expect(page.locator("#connection-test")).to_contain_text("16 tasks to train on", timeout=PATIENT)
    press(page, "Create environment")
    expect(page.get_by_text("GAME_KEY")).to_be_visible()
    expect(page.get_by_role("heading", name=re.compile("^Reward"))).to_have_text(["Reward environment"])


def test_placeholders_follow_the_chosen_loss(page, instance):
    page.goto(f"/runs/new/?environment={instance.create_environment()}")
    page.locator("summary", has_text="The objective").press("Enter")
    page.locator("[name='config.loss.name']").select_option("dapo")
    expect(field(page, "Epsilon high")).to_have_attribute("placeholder", "0.28")


def test_the_theme_is_remembered(page):
    page.goto("/")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
