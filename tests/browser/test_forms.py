"""No form loses typed work, repeats itself or destroys anything unasked."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.steps import field, follow, press, write_code

pytestmark = pytest.mark.full
MINE = "def reward(completion):\n    return 0.5\n"


def answer(page, action, *, accept):
    """Does something that must ask first, and gives the question."""
    asked = []
    page.once(
        "dialog", lambda dialog: (asked.append(dialog), dialog.accept() if accept else dialog.dismiss())
    )
    action()
    for _ in range(300):
        if asked:
            return asked[0].message or asked[0].type
        page.wait_for_timeout(50)
    raise AssertionError("Nothing was asked.")


def test_guesses_follow_the_dataset_and_typed_work_is_kept(page, instance):
    rows = [{"ID": at, "Customer message": f"hello {at}", "Label": "a"} for at in range(10)]
    first = instance.post(f"datasets/{instance.upload(rows)}/split/", size=2)
    second = instance.post(
        f"datasets/{instance.upload([{'q': str(at), 'target': 1} for at in range(10)])}/split/"
    )
    page.goto(f"/environments/new/?dataset={first['id']}")
    expect(field(page, "User")).to_have_value("{{ row['Customer message'] }}")
    field(page, "Training dataset").select_option(str(second["id"]))
    expect(field(page, "User")).to_have_value("{{ q }}")
    expect(field(page, "Held-out dataset")).to_have_value(str(second["held_out"]["id"]))
    expect(page.locator(".code-editor:visible")).to_contain_text("task['target']")
    field(page, "User").fill("Answer.")
    field(page, "Training dataset").select_option(str(first["id"]))
    expect(field(page, "User")).to_have_value("Answer.")

    page.locator("#name").fill("guessed")
    leave = page.get_by_role("link", name="Datasets", exact=True)
    assert answer(page, lambda: leave.click(no_wait_after=True), accept=False) == "beforeunload"
    cookies, questions = page.context.cookies(), []
    page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.accept()))
    page.context.clear_cookies(name=re.compile("coppice_"))
    press(page, "Create environment")
    expect(page.get_by_role("alert")).to_contain_text("You are signed out")
    page.context.add_cookies(cookies)
    page.get_by_role("button", name="Create environment").dblclick()
    expect(page.get_by_text("Saved as revision 1.")).to_be_visible()
    (saved,) = instance.results("environments/", name="guessed")
    assert (saved["prompt"]["user"], saved["eval_dataset"]) == ("Answer.", first["held_out"]["id"])

    follow(page, "Edit")  # What is typed and taken back is no work.
    field(page, "System").fill("x")
    field(page, "System").fill("")
    follow(page, "Datasets")
    expect(page).to_have_url(re.compile("/datasets/$"))
    assert questions == []


def test_a_save_on_the_bench_survives_the_form_that_was_open(signed_in, instance):
    environment = instance.create_environment("both")
    with signed_in.new_page() as form, signed_in.new_page() as bench:  # Not `page`: a 409 logs an error.
        form.goto(f"/environments/{environment}/edit/")
        field(form, "System").fill("Be brief.")
        bench.goto(f"/environments/{environment}/bench/")
        write_code(bench, MINE)
        press(bench, "Save revision")
        expect(bench.get_by_text("Saved as revision 2.")).to_be_visible()
        press(form, "Save revision")
        expect(form.get_by_role("alert")).to_contain_text("Save again to keep both")
        leave = form.get_by_role("link", name="Datasets", exact=True)
        assert answer(form, lambda: leave.click(no_wait_after=True), accept=False) == "beforeunload"
        press(form, "Save revision")
        expect(form.get_by_text("Saved as revision 3.")).to_be_visible()
    saved = instance.get(f"environments/{environment}/")
    assert (saved["prompt"]["system"], saved["rewards"][0]["code"]) == ("Be brief.", MINE)


def test_people_and_tokens_on_a_phone(page, instance):
    def fits():
        return page.locator("html, .scrolls").evaluate_all(
            "all => all.every(e => e.scrollWidth <= e.clientWidth)"
        )

    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/account/")
    field(page, "Name of a new token").fill("a laptop with a long name")
    page.get_by_role("button", name="Create token").dblclick()
    expect(page.locator("[data-secret]")).to_contain_text("cop_")
    assert fits()
    page.reload()
    expect(page.get_by_text("a laptop with a long name")).to_have_count(1)
    expect(page.locator("[data-secret]")).to_have_count(0)

    page.goto("/users/")
    follow(page, "Add a user")
    page.locator("#id_username").fill("a.colleague@example.org")
    page.locator("[name=usable_password][value=false]").check()
    press(page, "Save")
    expect(page.get_by_text("was added successfully")).to_be_visible()
    project = instance.post("projects/", name="phones")["id"]
    member = instance.post(f"projects/{project}/members/", username="a.colleague@example.org", role="owner")
    page.goto(f"/projects/{project}/")
    assert fits() and page.get_by_label("Role of owner").bounding_box()["width"] > 80
    remove = page.get_by_role("button", name="Remove a.colleague")
    assert "Remove a.colleague" in answer(page, remove.click, accept=False)
    assert "Leave phones?" in answer(page, lambda: press(page, "Leave"), accept=False)
    assert len(instance.results(f"projects/{project}/members/")) == 2

    follow(page, "a.colleague@example.org")
    answer(page, lambda: press(page, "Deactivate"), accept=True)
    expect(page.get_by_text("is deactivated.")).to_be_visible()
    assert fits() and not instance.get(f"users/{member['user']}/")["is_active"]
    press(page, "Reactivate")
    expect(page.get_by_text("can sign in again.")).to_be_visible()
    for path in ("/users/", "/projects/", f"/projects/{project}/audit-log/"):
        page.goto(path)
        assert fits(), path
