import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.steps import follow


def made_up_run(instance, steps):
    command = [sys.executable, "-m", "benchmarks.long_run_data", str(steps)]
    return int(subprocess.run(command, env=instance.env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def run(instance):
    """A run with more steps than a chart shows."""
    return made_up_run(instance, 1100)


@pytest.mark.full
def test_the_first_screen_has_the_answers_and_the_rest_is_in_tabs_with_addresses(page, instance, run):
    steady = "jsonb_build_object('retries', 0, 'traces_dropped', (step = 555)::int)"
    instance.query(f"UPDATE runs_step SET metrics = metrics || {steady} WHERE run_id = %s RETURNING id", run)
    page.goto(f"/runs/{run}/")
    for part in (
        "#is-moving",
        "#is-correct",
        "#reward-chart canvas",
        "#held-out-chart canvas",
        "#latest-sample",
    ):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    expect(page.locator("#checkpoints")).to_be_hidden()

    follow(page, "Metrics")
    expect(page).to_have_url(re.compile(r"\?tab=metrics$"))
    expect(page.locator("#chart-traces_dropped")).to_be_visible()  # For its one spike, far from either end.
    expect(page.locator("#steady-names")).to_contain_text("Retries")
    expect(page.locator("#chart-retries")).to_be_hidden()
    follow(page, "Behaviours")
    expect(page.locator("#behaviours")).to_contain_text("Nothing has become clearly more common.")
    page.go_back()
    page.reload()
    expect(page.locator("#chart-components canvas")).to_be_visible()
    expect(page.locator("#health")).to_be_hidden()

    anchors = [
        "chart-retries",
        "checkpoints",
        "sample-section",
        "ledger-section",
        "evaluation-section",
        "settings",
    ]
    for anchor in [*anchors, "curves"]:
        page.goto(f"/runs/{run}/#{anchor}")
        expect(page.locator(f"#{anchor}")).to_be_in_viewport()


@pytest.mark.full
def test_a_page_says_when_its_run_can_no_longer_be_read(signed_in, instance):
    run = made_up_run(instance, 1)
    with signed_in.browser.new_context(storage_state=signed_in.storage_state()) as context:
        page = context.new_page()
        sockets = []
        page.route_web_socket(re.compile("/ws/"), lambda socket: sockets.append(socket))
        page.goto(f"{instance.url}/runs/{run}/")
        expect(page.locator("#connection")).to_have_text("Live")
        context.clear_cookies()
        sockets[0].close()
        expect(page.get_by_text("You have been signed out")).to_be_visible()
        expect(page.locator("#connection")).to_be_hidden()

    with signed_in.new_page() as page:
        page.goto(f"/runs/{run}/")
        expect(page.locator("#connection")).to_have_text("Live")
        instance.api.delete(f"runs/{run}/").raise_for_status()
        expect(page.get_by_text("or you no longer have access")).to_be_visible()
        expect(page.locator("#connection")).to_be_hidden()


def test_a_curve_is_zoomed_and_leads_to_its_groups(page, run):
    page.goto(f"/runs/{run}/")
    chart = page.locator("#reward-chart")
    expect(chart.locator(".legend")).to_contain_text("step 1100")
    thinned = int(chart.get_attribute("data-points"))
    assert thinned <= 1000
    chart.scroll_into_view_if_needed()
    box = chart.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 150, box["y"] + 50, steps=3)
    page.mouse.up()
    first, last = (int(page.locator(f"#zoom [name={end}]").input_value()) for end in ("first", "last"))
    expect(chart).to_have_attribute("data-points", str(last - first + 1))

    for key in ("Home", "ArrowRight"):
        chart.locator(".plot").press(key)
    expect(chart.locator(".legend")).to_contain_text(f"step {first + 1}")
    chart.locator(".plot").press("Enter")
    expect(page).to_have_url(re.compile(rf"/runs/{run}/rollouts/\?step={first + 1}$"))

    page.goto(f"/runs/{run}/")
    page.locator("#held-out-chart .u-over").click(position={"x": 1, "y": 50})
    expect(page).to_have_url(re.compile(r"\?eval_step=0$"))


def test_a_log_is_read_from_its_end_and_stays_text(page, instance, run):
    folder = instance.home / "runs" / str(run)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "attempt-1.log").write_text(
        "the first line\n" + "filler\n" * 10_000 + "10%\r\x1b[1m<b>done</b>\n"
    )
    page.goto(f"/runs/{run}/#logs")
    expect(page.locator("#log")).to_contain_text("filler\n<b>done</b>")
    expect(page.locator("#log")).not_to_contain_text("the first line")
    page.get_by_role("button", name="Show earlier").click()
    expect(page.locator("#log")).to_contain_text("the first line")
    assert page.locator("#log").text_content().count("filler\n") == 10_000


def test_a_run_is_found_ticked_and_overlaid(page, run):
    page.goto("/")
    page.get_by_label("Search runs").fill("made-up long")
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("search="))
    page.get_by_label("Compare long run").check()
    page.get_by_role("button", name="Compare 1 run").click()
    expect(page.locator("[data-metric=reward_mean] .legend")).to_contain_text("long run")
    page.get_by_label("Another metric").select_option("grad_norm")
    page.get_by_role("button", name="Show", exact=True).click()
    page.locator("[data-metric=grad_norm]").scroll_into_view_if_needed()
    expect(page.locator("[data-metric=grad_norm] canvas")).to_be_visible()
