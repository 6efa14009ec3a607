"""A deployment's life, from the wheel that the images install."""

import json
import re
import shutil
import signal
import socket
import ssl
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.docker.files import generate_secrets
from tests.docker.stack import Stack, install_wheel
from tests.support.instance import Instance
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def new_stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployment")
    programs, secrets = install_wheel(folder), generate_secrets(folder)
    return lambda name: Stack(folder / name, programs, secrets)


@pytest.fixture(scope="module")
def stack(new_stack):
    with new_stack("shared") as stack:
        stack.start_valkey()
        stack.start("web")
        yield stack


def client_of(stack, token=None):
    client = Instance(stack.folder / "home")
    client.token = token or stack.run("web", "coppice", "token").stdout.strip()
    url, headers = (
        f"http://127.0.0.1:{stack.ports['8000']}/api/v1/",
        {"Authorization": f"Bearer {client.token}"},
    )
    client.api = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False))
    return client


class ToLoopback(httpx.HTTPTransport):
    """Not every resolver knows the names under `localhost`."""

    def handle_request(self, request):
        url, extensions = request.url.copy_with(host="127.0.0.1"), {"sni_hostname": request.url.host}
        return super().handle_request(
            httpx.Request(
                request.method,
                url,
                headers=request.headers,
                content=request.read(),
                extensions=request.extensions | extensions,
            )
        )


def test_a_browser_works_through_the_tls_proxy(stack):
    trust = ssl.create_default_context(cafile=stack.start_proxy())
    link = wait_until(lambda: re.search(r"\S+/sign-in/\S+(?=\n)", stack.log("web")), 60, "No sign-in link")[0]
    assert link.startswith(stack.url)
    client = client_of(stack)
    run = client.launch(client.create_environment(), "a/model")
    client.post(f"runs/{run}/stop/")

    with httpx.Client(base_url=stack.url, transport=ToLoopback(verify=trust), timeout=30) as browser:
        assert browser.get(link, follow_redirects=True).status_code == 200
        assert [cookie.secure for cookie in browser.cookies.jar] == [True] * 3
        assert browser.get("/static/js/run/stream.js").status_code == 200
        assert browser.get("/api/v1/datasets/?page_size=1").json()["next"].startswith(stack.url)
        form = {"name": "laptop", "csrfmiddlewaretoken": browser.cookies["csrftoken"]}
        for origin, status in [(stack.url, 200), ("https://elsewhere.example", 403)]:
            assert (
                browser.post("/account/tokens/", data=form, headers={"Origin": origin}).status_code == status
            )
        cookie = {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}

    def first_event(origin):
        url = f"wss://{urlsplit(stack.url).netloc}/ws/runs/{run}/?after=0"
        with (
            socket.create_connection(("127.0.0.1", stack.ports["443"])) as plain,
            connect(
                url, sock=plain, ssl=trust, origin=origin, additional_headers=cookie, proxy=None
            ) as events,
        ):
            return json.loads(events.recv(30))

    assert first_event(stack.url)["type"] == "status"
    with pytest.raises(InvalidStatus, match="403"):
        first_event("https://elsewhere.example")


def test_health_checks_notice_what_is_down(stack):
    assert stack.check("postgres").returncode == 0
    stack.start("gpu-worker")
    assert "No worker named 'cpu'" in stack.check("cpu-worker").stderr

    stack.send_signal("gpu-worker", signal.SIGKILL)  # Its last report is still fresh.
    assert "does not answer through the broker" in stack.check("gpu-worker").stderr

    stack.stop("valkey")
    assert [name for name in ("valkey", "web", "gpu-worker") if stack.check(name).returncode == 0] == []
    stack.start_valkey()


def test_a_run_saves_on_sigterm_and_resumes_from_a_backup(new_stack, tiny_model):
    with new_stack("old") as old:
        old.start_valkey()
        old.start("web")
        old.start("cpu-worker")
        client = client_of(old)
        run = client.launch(client.create_environment(), tiny_model, steps=10_000)
        client.wait_for(run, step=1, seconds=240)
        assert old.stop("cpu-worker") == 0
        saved = client.get(f"runs/{run}/")
        assert saved["status"] == "queued"
        metrics = client.results(f"runs/{run}/metrics/")
        assert old.stop("web") == 0
        old.run_documented("pg_dump")
        old.run_documented("tar --create")
    shutil.rmtree(old.folder / "home")

    with new_stack("new") as new:
        for name in ("coppice.dump", "home.tar"):
            shutil.copy(old.folder / name, new.folder)
        new.run_documented("pg_restore")
        new.run_documented("tar --extract")
        new.start_valkey()
        new.start("web")
        new.start("cpu-worker")
        client = client_of(new, client.token)
        client.wait_for(run, step=saved["step"] + 1, seconds=240)
        # A run that began anew would have other timings.
        assert client.results(f"runs/{run}/metrics/")[: len(metrics)] == metrics
