"""`coppice up`: starts the services, the web server and a worker, and stops them in the opposite order.

Whatever imports a model is imported late, because settings can load only once the services have addresses.
"""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx

from rollouts.errors import CoppiceError
from webapp.local.address import allow_host, listen, local_url, public_url
from webapp.local.children import (
    Child,
    ChildSupervisor,
    end_orphaned_children,
    start_web_server,
    start_worker,
)
from webapp.local.database import migrate, set_up_django
from webapp.local.guard import guarded
from webapp.local.interrupts import Interrupted, Interrupts
from webapp.local.locks import home_in_use, published_url, sole_server
from webapp.local.programs import provide_bubblewrap
from webapp.local.server import Restartable
from webapp.local.services import running_services
from webapp.local.terminal import say, step
from webapp.workers.hardware import cpu_slots

READY_SECONDS = 120
TICK_SECONDS = 0.5
STOPPING = "Stopping. Runs save a checkpoint and go on at the next start; Ctrl-C again skips the checkpoint."


def up(home: Path, host: str, port: int, demo: bool, with_worker: bool = True) -> None:
    interrupts = Interrupts()
    cpu_slots()  # A bad setting is named before anything starts.
    public = public_url()
    servers: list[Restartable] = []
    with suppress(Interrupted), ExitStack() as started:
        with interrupts.raising():
            started.enter_context(sole_server(home))
            lock = started.enter_context(home_in_use(home))
            end_orphaned_children(home)
            listener = started.enter_context(listen(host, port))
            guard = started.enter_context(guarded(home, lock))
            with step("Starting the database and the broker"):
                services = started.enter_context(running_services(home, servers))
            with step("Preparing the database"):
                allow_host(host)
                set_up_django(home, services)
                migrate()
                from webapp.workers.home import mark_home

                mark_home()
            if with_worker:
                provide_bubblewrap()  # Here, where its download shows.

        url = local_url(host, listener)
        (home / "python").write_text(sys.executable)  # With it, a client that lacks the service gets a token.
        started.enter_context(published_url(home, url))
        children = [start_web_server(home, listener, guard)]
        started.callback(children[0].stop, lambda: interrupts.hurried)
        if with_worker:
            children.append(start_worker(home, guard))
            started.callback(_stop_worker, children[1], interrupts)
        with step("Starting the web server" + " and the worker" * with_worker):
            _wait_until_healthy(url, children, interrupts, with_worker)

        chores = [ChildSupervisor(each).tick for each in (*servers, *children)]
        chores += _open_for_use(home, public or url, demo, started)
        while not interrupts.requested:
            for chore in chores:
                chore()
            time.sleep(TICK_SECONDS)
    say("Stopped.")


def _wait_until_healthy(url: str, children: list[Child], interrupts: Interrupts, with_worker: bool) -> None:
    deadline, answer = time.monotonic() + READY_SECONDS, "nothing"
    with httpx.Client(trust_env=False, timeout=2) as client:
        while time.monotonic() < deadline:
            interrupts.check()
            for child in children:
                if death := child.death():
                    raise death
            with suppress(httpx.TransportError):
                response = client.get(
                    f"{url}/healthz", params=None if with_worker else {"worker": "optional"}
                )
                if response.is_success:
                    return
                answer = response.text[:200]
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    raise children[0].log.failure(f"{url}/healthz answers {response.status_code}")
            time.sleep(0.1)
    logs = children[0].log.path.parent
    raise CoppiceError(f"After {READY_SECONDS} s, {url}/healthz still answers {answer}. See {logs}.")


def _open_for_use(home: Path, url: str, demo: bool, started: ExitStack) -> list[Callable[[], None]]:
    """Prints the sign-in link, and returns what there is to do at every tick from now on."""
    from webapp.accounts.services import create_sign_in_path, instance_owner
    from webapp.demo.follow import DemoFollower
    from webapp.demo.launch import ensure_demo
    from webapp.local.upkeep import Upkeep

    owner, upkeep = instance_owner(), Upkeep(home)
    upkeep.tick()
    run = ensure_demo(owner) if demo else None
    link = url + create_sign_in_path(owner) + (f"?next=/runs/{run.pk}/" if run else "")
    say(f"\nCoppice is up at {url}, with its data in {home}. Ctrl-C stops it.", "bold")
    say(f"Sign in (the link works once): {link}\n")
    if run is None:
        return [upkeep.tick]
    follower = started.enter_context(closing(DemoFollower(run, f"{url}/runs/{run.pk}/")))
    return [upkeep.tick, follower.tick]


def _stop_worker(worker: Child, interrupts: Interrupts) -> None:
    with step(STOPPING):
        worker.stop(lambda: interrupts.hurried)
