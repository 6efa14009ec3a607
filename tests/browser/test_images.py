"""From a folder of images, through a run of a vision model, to a playground that outlasts its endpoint."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PATIENT, field, follow, press
from tests.support.archives import write_tree
from tests.support.vision import noise_image, save_vision_model
from tests.support.waiting import wait_until

IMAGES = {f"scans/é{number}.png": noise_image(number) for number in range(6)}
TABLE = "file_name,label\n" + "".join(f"{name},{at}\n" for at, name in enumerate(IMAGES))
PROMPT = {"user": "Which digit?", "images": ["file_name"]}


def expect_thumbnail(page, within="main"):
    image = page.locator(f"{within} .thumbnail img").locator("visible=true").first
    image.scroll_into_view_if_needed()
    expect(image).to_have_js_property("naturalWidth", 24)


def upload(page, folder):
    page.goto("/datasets/new/")
    page.locator("#folder").set_input_files(folder)
    expect(page.get_by_text("7 files are ready")).to_be_visible()
    press(page, "Upload")
    expect_thumbnail(page)
    return int(page.url.split("/")[-2])


def preview(page, instance, environment, model):
    def ended():
        return (record := instance.get(f"prompt-previews/{job['id']}/"))["ended_at"] and record

    settings = {"model": str(model), "processor_kwargs": {"do_image_splitting": False}}
    job = instance.post("prompt-previews/", environment=environment, **settings)
    first = wait_until(ended, 120, "the preview has not ended")["result"]["training"]["examples"][0]
    assert first["text"].count("<image>[4 tokens]") == 1
    page.goto(f"/environments/{environment}/preview/")
    expect_thumbnail(page)


def inspect(page, run):
    page.goto(f"/runs/{run}/")
    expect_thumbnail(page)
    page.goto(f"/runs/{run}/rollouts/")
    expect_thumbnail(page)
    follow(page, "Side by side")
    expect_thumbnail(page, ".turn")
    page.locator(".sibling footer a").first.click()
    expect(page.locator("#tokens .thumbnail")).to_have_count(1)
    page.locator("#tokens .thumbnail").hover()
    expect(page.locator("#token-facts")).to_contain_text("Image")

    # Every rollout matches, so the last held-out point lies on the last step's.
    page.goto(f"/runs/{run}/search/?reward_min=0")
    expect(page.locator("#share-chart")).to_have_attribute("data-points", re.compile("[23]"))
    plot = page.locator("#share-chart .u-over")
    plot.click(position={"x": plot.bounding_box()["width"] - 1, "y": 2})
    expect(page).to_have_url(re.compile("eval_step=2"))
    expect_thumbnail(page, "#matches")


def chat(page, instance, run, file):
    (checkpoint, *_) = instance.results(f"runs/{run}/checkpoints/")
    page.goto(f"/checkpoints/{checkpoint['id']}/playground/")
    press(page, "Serve it")
    expect_thumbnail(page, "#attached")  # One of the run's own tasks.
    page.locator("#image-files").set_input_files(file)
    expect(page.locator("#attached img")).to_have_count(2)
    expect(page.locator("#send")).to_be_enabled(timeout=PATIENT)
    press(page, "Send to both")
    expect(page.locator(".turn[data-role=assistant]")).to_have_count(2, timeout=PATIENT)
    expect(page.locator(".turn img")).to_have_count(4)

    field(page, "Message").fill("And now?")
    (endpoint,) = instance.results("endpoints/", checkpoint=checkpoint["id"])
    instance.post(f"endpoints/{endpoint['id']}/stop/")
    expect(page.locator("#status")).to_have_text("stopped")
    expect(page.locator("#send")).to_be_disabled()
    press(page, "Serve it")
    expect(page.locator("#send")).to_be_enabled(timeout=PATIENT)
    expect(field(page, "Message")).to_have_value("And now?")
    press(page, "Send to both")
    expect(page.locator(".turn[data-role=assistant]")).to_have_count(4, timeout=PATIENT)
    press(page, "Stop serving")
    expect(page.get_by_role("button", name="Serve it")).to_be_visible()


@pytest.mark.full
@pytest.mark.timeout(900)
def test_from_a_folder_of_images_to_the_playground(page, instance, tmp_path):
    model = save_vision_model(tmp_path / "model")
    folder = write_tree(
        tmp_path / "digits", {"metadata.csv": TABLE} | {name: each.data for name, each in IMAGES.items()}
    )
    dataset = upload(page, folder)
    assert upload(page, folder) == dataset
    expect(page.get_by_text("This file was uploaded before")).to_be_visible()
    split = instance.post(f"datasets/{dataset}/split/", size=2)
    environment = instance.create_environment(
        "digits", dataset=split["id"], eval_dataset=split["held_out"]["id"], prompt=PROMPT
    )
    preview(page, instance, environment, model)
    run = instance.launch(environment, model, steps=2)
    ended = instance.wait_for(run, seconds=300)
    assert ended["status"] == "succeeded", ended["error"]
    inspect(page, run)
    chat(page, instance, run, folder / next(iter(IMAGES)))
