import pytest
from playwright.sync_api import expect

from tests.support.waiting import wait_until


@pytest.mark.full
def test_a_page_that_stays_open_takes_back_the_steps_that_a_resumed_run_undoes(page, instance, tiny_model):
    settings = {"steps": 100_000, "max_restarts": 0, "checkpoints": {"every": None}, "eval": {"every": 2}}
    run = instance.launch(instance.create_environment(), tiny_model, **settings)
    page.goto(f"/runs/{run}/")
    instance.wait_for(run, step=5, seconds=300)
    instance.job_processes(run)[0].kill()
    instance.wait_for(run, "failed")
    expect(page.locator("#cause")).to_contain_text("SIGKILL")

    # The next attempt ends sooner than this one did, so whatever the page fails to take back would show.
    shorter = "jsonb_set(config::jsonb, '{steps}', '3')::text"
    instance.query(f"UPDATE runs_run SET config = {shorter} WHERE id = %s RETURNING id", run)
    page.get_by_role("button", name="Resume").click()
    wait_until(lambda: instance.get(f"runs/{run}/")["status"] == "succeeded", 300, "it has not succeeded")
    expect(page.locator("#notices")).to_contain_text("Attempt 2 began anew, with no checkpoint. Steps 1 to")
    expect(page.locator("#progress-text")).to_have_text("Step 3 of 3")
    expect(page.locator("#failure")).to_be_hidden()
    for chart in ("#reward-chart", "#held-out-chart"):
        page.locator(chart).scroll_into_view_if_needed()
        expect(page.locator(f"{chart} .legend")).to_contain_text("step 3")
        expect(page.locator(chart)).to_have_attribute("data-points", "3")
    expect(page.locator("#samples .help a")).to_have_text(["Step 3", "Step 2", "Step 1"])
    expect(page.locator("#ledger")).to_contain_text("all accounted for")
