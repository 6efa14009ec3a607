import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import Error, expect, sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
PRINT_LINK = "from webapp.accounts.services import *; print(create_sign_in_path(instance_owner()))"
expect.set_options(timeout=15_000)


# Not for the whole session: Playwright's event loop would break async tests and the ORM in later modules.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        executable = os.environ.get("COPPICE_CHROMIUM") or shutil.which("chromium")
        try:
            browser = playwright.chromium.launch(executable_path=executable, args=QUIET)
        except Error as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(
                "No Chromium could be launched. Run `playwright install chromium`, or set COPPICE_CHROMIUM. "
                + error.message.splitlines()[0]
            )
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def signed_in(browser, instance):
    """A browser that came in by a one-time link."""
    shell = [sys.executable, "-m", "django", "shell", "--settings=webapp.settings", "-v0", "-c", PRINT_LINK]
    link = subprocess.run(shell, env=instance.env, capture_output=True, text=True, check=True).stdout.strip()
    context = browser.new_context(base_url=instance.url)
    with context.new_page() as page:
        page.goto(link)
        expect(page).to_have_url(f"{instance.url}/")
    return context


@pytest.fixture
def page(signed_in, instance):
    """A page that must log no error and ask nothing of any other host."""
    errors, addresses = [], []
    with signed_in.new_page() as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: addresses.append(request.url))
        page.on("websocket", lambda socket: addresses.append(socket.url.replace("ws", "http", 1)))
        yield page
    # htmx also logs a request that it has itself replaced by a newer one. One that fails logs a line of its own.
    assert [each for each in errors if not each.startswith(("htmx:afterRequest", "htmx:sendAbort"))] == []
    assert [address for address in addresses if not address.startswith(f"{instance.url}/")] == []
