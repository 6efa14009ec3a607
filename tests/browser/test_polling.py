"""Fragments that keep themselves current, through outages and without disturbing their reader."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import PATIENT, field, press
from tests.support.receiver import receiving

pytestmark = pytest.mark.full

LONGEST_INTERVAL_MS = 5000
MARKUP = "<img class=injected hx-get=/account/ hx-trigger=load>"
# Counted in the page as they are sent, so that a test can tell that none was.
COUNT_REQUESTS = "window.sent = 0; addEventListener('htmx:beforeSend', () => sent++)"


@pytest.fixture
def shaky_page(signed_in):
    """A page of its own session, whose requests may fail. Its scripts must not."""
    errors = []
    context = signed_in.browser.new_context(storage_state=signed_in.storage_state())
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(str(error)))
    yield page
    context.close()
    assert errors == []


def visit(page, url):
    page.clock.install()
    page.add_init_script(COUNT_REQUESTS)
    page.goto(url)


def poll(page, until="htmx:afterSwap"):
    page.evaluate("name => addEventListener(name, () => (window.heard = true), {once: true})", until)
    page.evaluate("window.heard = false")
    page.clock.fast_forward(LONGEST_INTERVAL_MS)
    page.wait_for_function("() => window.heard")


def requests_in_a_round(page):
    before = page.evaluate("window.sent")
    page.clock.run_for(LONGEST_INTERVAL_MS)
    return page.evaluate("window.sent") - before


def spoil(fragment):
    """So that an answer differs from what is shown, and a swap can be seen."""
    fragment.evaluate("element => element.append('spoilt')")


FAILURES = {
    "the connection is lost": lambda page: page.route("**/workers/", lambda route: route.abort()),
    "the server fails": lambda page: page.route(
        "**/workers/", lambda route: route.fulfill(status=500, body="<div id=workers>An error</div>")
    ),
    "the user is signed out": lambda page: page.context.clear_cookies(),
    "no answer comes": lambda page: (
        page.route("**/workers/", lambda route: None),
        page.evaluate("htmx.config.timeout /= 100"),
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_poll_that_fails_changes_nothing_and_is_tried_again(shaky_page, instance, failure):
    page, workers = shaky_page, shaky_page.locator("#workers")
    visit(page, f"{instance.url}/workers/")
    cookies, deadline = page.context.cookies(), page.evaluate("htmx.config.timeout")
    FAILURES[failure](page)
    poll(page, until="fragment:failed")
    spoil(workers)
    poll(page, until="fragment:failed")
    expect(workers).to_contain_text(re.compile("Queue.*spoilt", re.DOTALL))
    expect(page).to_have_title("Workers · Coppice")

    page.evaluate("deadline => (htmx.config.timeout = deadline)", deadline)
    page.unroute_all()
    page.context.add_cookies(cookies)
    poll(page)
    expect(workers).not_to_contain_text("spoilt")


def test_a_poll_waits_while_its_text_is_selected_or_its_tab_is_hidden(page):
    visit(page, "/workers/")
    page.get_by_role("heading", name="Queue").select_text()
    assert requests_in_a_round(page) == 0
    page.evaluate("getSelection().empty()")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    assert requests_in_a_round(page) == 0
    page.evaluate("delete document.hidden")
    poll(page)


def test_a_webhooks_log_keeps_what_is_typed_opened_and_focused(page, instance):
    with receiving() as receiver:
        visit(page, "/webhooks/")
        field(page, "Name").fill(MARKUP)
        page.locator("[name=url]").fill(receiver.url)
        press(page, "Add webhook")
        expect(page).to_have_url(re.compile(r"/webhooks/\d+/$"))
        assert requests_in_a_round(page) == 0
        press(page, "Send a test")
        log = page.locator("#deliveries")
        expect(log.locator(".status")).to_have_text("succeeded", timeout=PATIENT)
        assert requests_in_a_round(page) == 0

        receiver.answers = ["trickle"]
        press(page, "Send a test")
        expect(log.locator(".status")).to_have_text(["pending", "succeeded"])
        page.locator("summary", has_text="Settings").click()
        field(page, "Name").fill("half a name")
        log.locator("summary").last.click()
        again = page.get_by_role("button", name="Send again")
        again.focus()
        spoil(log)
        poll(page)
        expect(log).not_to_contain_text("spoilt")
        expect(again).to_be_focused()
        expect(field(page, "Name")).to_have_value("half a name")
    expect(log.locator(".status").first).not_to_have_text("pending", timeout=PATIENT)
    expect(log.locator("details[open]")).to_have_count(1)
    assert requests_in_a_round(page) == 0
    assert page.locator(".injected").count() == 0
    instance.api.delete(f"webhooks/{page.url.split('/')[-2]}/").raise_for_status()


def test_a_page_follows_its_job_through_an_outage_to_its_end(shaky_page, instance, tiny_model):
    page = shaky_page
    page.route(
        "**/preview/",
        lambda route: route.fallback() if route.request.is_navigation_request() else route.abort(),
    )
    page.goto(f"{instance.url}/environments/{instance.create_environment('followed')}/preview/")
    field(page, "Model").fill(str(tiny_model))
    press(page, "Preview")
    expect(page.locator("#job")).to_contain_text("Coppice does not answer.")
    page.unroute_all()
    expect(page.locator("details[open] pre")).to_contain_text("name a colour", timeout=PATIENT)
    expect(page.locator("[hx-get]")).to_have_count(0)


def test_the_bench_follows_a_trial_and_gives_up_on_a_silent_server(shaky_page, instance):
    page, trial = shaky_page, shaky_page.locator("#trial")
    page.goto(f"{instance.url}/environments/{instance.create_environment('tried')}/bench/")
    press(page, "Previous")
    expect(page.locator("#bench-task")).to_contain_text("name a colour 23")
    field(page, "Task").fill("7")
    expect(page.locator("#bench-task")).to_contain_text("name a colour 7")

    field(page, "Answer").fill(MARKUP)
    press(page, "Try")
    expect(page.locator("#bench-status")).to_contain_text("Done. Reward", timeout=PATIENT)
    expect(page.locator("#try")).to_be_focused()
    expect(field(page, "Answer")).to_have_value(MARKUP)
    expect(page.locator("#trial[hx-get], .injected")).to_have_count(0)

    page.route("**/*", lambda route: route.abort() if route.request.method == "GET" else route.fallback())
    press(page, "Try")
    expect(trial).to_contain_text("Coppice did not answer.", timeout=PATIENT)
    expect(page.locator("#trial[hx-get]")).to_have_count(0)
    expect(page.locator("#try")).to_be_enabled()


def test_a_connection_test_is_followed_and_a_refused_one_says_so(shaky_page, instance):
    page, panel = shaky_page, shaky_page.locator("#connection-test")
    page.goto(f"{instance.url}/environments/{instance.create_environment('connected')}/edit/")
    field(page, "Name").first.fill("half a name")
    with instance.starting_no_job():
        press(page, "Test connection")
        expect(page.locator("#test-connection")).to_be_disabled()
    expect(panel).to_contain_text("24 tasks to train on", timeout=PATIENT)
    expect(field(page, "Name").first).to_have_value("half a name")

    page.context.clear_cookies()
    press(page, "Test connection")
    expect(panel).to_have_text("The test could not be started. Is Coppice up, and are you signed in?")
    expect(page.locator("#test-connection")).to_be_enabled()


def test_a_run_is_polled_only_while_it_goes_on(page, instance, tiny_model):
    run = instance.launch(instance.create_environment("polled"), tiny_model, MARKUP, steps=100_000)
    polling = page.locator("[hx-trigger^=every]")
    visit(page, f"/runs/{run}/")
    expect(polling).to_have_count(2)
    press(page, "Pause")
    expect(polling).to_have_count(0, timeout=PATIENT)
    press(page, "Resume")
    expect(polling).to_have_count(2)

    page.goto("/?search=injected")
    tick = page.locator(f"#choose-{run}")
    tick.check()
    instance.post(f"runs/{run}/stop/")
    expect(page.locator("#runs .status")).to_have_text("stopped", timeout=PATIENT)
    expect(tick).to_be_checked()
    expect(tick).to_be_focused()
    assert requests_in_a_round(page) == 0
    assert page.locator(".injected").count() == 0
