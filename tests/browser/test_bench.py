from playwright.sync_api import expect

from webapp.demo import data, recipe


def test_a_hackable_reward_is_found_and_mended_by_keyboard(page, instance):
    hackable = [{"kind": "python", "name": "topic", "code": recipe.REWARD.replace("1 / len(words)", "1.0")}]
    environment = instance.create_environment(
        "bench", dataset=instance.upload(data.held_out_rows()), prompt=recipe.SPEC["prompt"], rewards=hackable
    )
    page.goto(f"/environments/{environment}/bench/")
    editors, keys = page.locator(".code-editor:visible"), page.keyboard
    editor, more = editors.locator("textarea"), page.locator("summary:visible", has_text="More settings")
    expect(editors).to_have_count(1)
    editor.focus()
    keys.press("Tab")  # Passing through leaves the code alone.
    expect(more).to_be_focused()
    keys.press("Control+Enter")
    expect(page.get_by_text("This reward can be gamed.")).to_be_visible(timeout=90_000)

    editor.focus()
    keys.press("Control+A")
    keys.insert_text(recipe.REWARD)
    keys.press("Tab")
    keys.press("Escape")
    keys.press("Tab")
    expect(more).to_be_focused()
    keys.press("Control+Enter")
    expect(page.get_by_text("No warnings", exact=True)).to_be_visible(timeout=90_000)
    page.get_by_role("button", name="Save revision").press("Enter")
    expect(page.get_by_text("Saved as revision 2.")).to_be_visible()
    assert instance.get(f"environments/{environment}/")["rewards"][0]["code"] == f"{recipe.REWARD}    "

    page.get_by_role("button", name="Add a reward").click()
    expect(editors).to_have_count(2)


def test_an_edit_that_is_tried_during_a_trial_is_tried_after_it(page, instance):
    rewards = [{"kind": "exact_match", "column": "topic"}]
    environment = instance.create_environment(
        "busy bench",
        dataset=instance.upload(data.held_out_rows()),
        prompt=recipe.SPEC["prompt"],
        rewards=rewards,
    )
    page.goto(f"/environments/{environment}/bench/")
    polls, tries = [], []
    page.route("**/reward-trials/*/", lambda route: polls.append(route), times=1)
    page.on("request", lambda request: request.url.endswith("/try/") and tries.append(request))
    page.get_by_label("Also probe").uncheck()
    answer = page.get_by_role("textbox", name="Answer")
    answer.fill("wrong")
    with page.expect_request("**/reward-trials/*/"):
        answer.press("Control+Enter")
    answer.fill(data.held_out_rows()[0]["topic"])
    answer.press("Control+Enter")
    answer.press("Control+Enter")
    polls[0].continue_()
    expect(page.locator("#bench-status")).to_have_text("Done. Reward 1.000", timeout=90_000)
    assert len(tries) == 2
