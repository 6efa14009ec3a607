"""Checks of an instance. Whatever imports a model is imported late, once the settings are known to load."""

import ipaddress
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import redis
from django.core import checks
from django.db import Error as DatabaseError
from django.db import NotSupportedError, connection
from django.db.models import Model
from django.utils import timezone

from rollouts.errors import CoppiceError
from webapp.doctor.diagnosis import Diagnosis, first_line
from webapp.jobs.needs import QUEUES
from webapp.local.address import public_url
from webapp.local.database import pending_migrations, set_up_django
from webapp.local.locks import running_url
from webapp.local.programs import OLDEST_BROKER, OLDEST_POSTGRES
from webapp.workers.hardware import cpu_slots

WEB_SECONDS = 20
LONG_WITHOUT_A_STEP = timedelta(minutes=30)
LONG_QUEUED = timedelta(hours=1)
LONG_LAPSED = timedelta(minutes=2)
NOT_STARTED = Diagnosis(
    "skip", "Not running. `coppice up` starts a private one, and downloads it if need be."
)
NO_SETTINGS = Diagnosis("skip", "It needs the settings.")
NO_DATABASE = Diagnosis("skip", "It needs the database.")
USE_TLS = "Put a TLS proxy in front, and set COPPICE_PUBLIC_URL to its https address."


class Examination:
    """Its checks are called in the order written, and each skips itself where an earlier one has failed."""

    def __init__(self, home: Path, scratch: Path) -> None:
        self._home, self._scratch = home, scratch
        self._url: str | None = None
        self._has_settings = self._has_database = False

    def settings(self) -> Diagnosis:
        cpu_slots()
        was_used = (self._home / "secrets").is_dir()
        self._url = running_url(self._home) if was_used else None
        set_up_django(self._home if was_used else self._scratch)  # Loading them makes keys in the home.
        self._has_settings = True
        return Diagnosis("ok", "The environment's variables are valid.")

    def web(self) -> Diagnosis:
        if not self._has_settings:
            return NO_SETTINGS
        if not self._url:
            return Diagnosis("skip", "Not running in this home. `coppice up` starts it.")
        try:
            status = httpx.get(
                f"{self._url}/static/mark.svg", timeout=WEB_SECONDS, trust_env=False
            ).status_code
        except httpx.TransportError as error:
            if not self._listening_on():
                return Diagnosis("skip", "It runs on another machine or in another container.")
            cause = first_line(error) or type(error).__name__
        else:
            if status in (httpx.codes.OK, httpx.codes.MOVED_PERMANENTLY):
                return Diagnosis("ok", self._url)
            cause = f"status {status}"
        return Diagnosis("fail", f"{self._url} does not answer: {cause}", self._see("web"))

    def postgres(self) -> Diagnosis:
        return self._of_service("DATABASE_URL", self._postgres)

    def broker(self) -> Diagnosis:
        return self._of_service("REDIS_URL", self._broker)

    def workers(self) -> Diagnosis:
        return self._from_database(self._workers)

    def runs(self) -> Diagnosis:
        return self._from_database(_stuck_runs)

    def production(self) -> Diagnosis:
        if not self._has_settings:
            return NO_SETTINGS
        if (public := public_url()) and public.startswith("https:"):
            if issues := checks.run_checks(tags=[checks.Tags.security], include_deployment_checks=True):
                remedy = "`python manage.py check --deploy` lists all that Django objects to."
                return Diagnosis("fail", issues[0].msg, remedy)
            return Diagnosis("ok", f"{public} passes Django's deploy check.")
        hosts = [urlsplit(public).hostname or ""] if public else self._listening_on()
        if exposed := [host for host in hosts if not _is_loopback(host)]:
            return Diagnosis("warn", f"Passwords and tokens reach {exposed[0]} unencrypted.", USE_TLS)
        return Diagnosis("skip", "COPPICE_PUBLIC_URL is not https, which is fine on loopback.")

    def _of_service(self, variable: str, check: Callable[[], Diagnosis]) -> Diagnosis:
        if not self._has_settings:
            return NO_SETTINGS
        # A stopped instance's recorded ports may be another program's by now.
        return check() if self._url or os.environ.get(variable) else NOT_STARTED

    def _postgres(self) -> Diagnosis:
        try:
            with connection.cursor() as cursor:
                cursor.execute("SELECT current_setting('server_version'), pg_is_in_recovery()")
                version, is_replica = cursor.fetchone()
            is_behind = pending_migrations()
        except NotSupportedError as error:
            return Diagnosis("fail", first_line(error), f"Use Postgres {OLDEST_POSTGRES} or newer.")
        except DatabaseError as error:
            return Diagnosis(
                "fail",
                f"It does not answer: {first_line(error)}",
                self._how_to_reach("DATABASE_URL", "postgres"),
            )
        finally:
            connection.close()
        if is_replica:
            return Diagnosis("fail", f"{version}, a read-only replica", "Point DATABASE_URL at the primary.")
        if is_behind:
            remedy = "Start this version's `coppice up`, which migrates."
            return Diagnosis("fail" if self._url else "warn", f"{version}, with migrations to apply", remedy)
        self._has_database = True
        return Diagnosis("ok", f"{version}, migrated")

    def _broker(self) -> Diagnosis:
        from webapp.broker import broker_client

        try:
            with broker_client() as client:
                server = dict(client.info("server"))
        except (redis.RedisError, ValueError) as error:
            return Diagnosis(
                "fail", f"It does not answer: {first_line(error)}", self._how_to_reach("REDIS_URL", "broker")
            )
        if int(str(server["redis_version"]).partition(".")[0]) < OLDEST_BROKER:
            return Diagnosis(
                "fail", f"Redis {server['redis_version']}", f"Use version {OLDEST_BROKER} or newer."
            )
        name = "valkey" if "valkey_version" in server else "redis"
        return Diagnosis("ok", f"{name.capitalize()} {server[f'{name}_version']}")

    def _from_database(self, check: Callable[[], Diagnosis]) -> Diagnosis:
        if not self._has_database:
            return NO_DATABASE
        try:
            return check()
        finally:
            connection.close()

    def _workers(self) -> Diagnosis:
        from webapp.workers.home import check_home, is_home_marked
        from webapp.workers.models import Worker

        try:
            if is_home_marked():
                check_home()
        except CoppiceError:
            detail = f"{self._home} is not the home of this database's `coppice up`."
            return Diagnosis("fail", detail, "Mount that one, and name it in COPPICE_HOME.")
        workers = list(Worker.objects.all())
        if not (up := [each for each in workers if each.is_up]):
            remedy = (
                f"Start `coppice worker`. For that of `coppice up`, see {self._home / 'logs' / 'worker.log'}."
            )
            return Diagnosis("fail", "None is up, so no run can start.", remedy)
        if silent := [each.name for each in workers if each.accepting and not each.is_up]:
            return Diagnosis(
                "warn", f"Fallen silent: {', '.join(silent)}", "Start `coppice worker` there again."
            )
        if unserved := [queue for queue in QUEUES if not any(queue in each.queues for each in up)]:
            remedy = f"Start `coppice worker --queues {','.join(unserved)}`."
            return Diagnosis("warn", f"None serves {', '.join(unserved)}.", remedy)
        return Diagnosis("ok", f"Up: {', '.join(each.name for each in up)}")

    def _listening_on(self) -> list[str]:
        port = urlsplit(self._url or "").port
        with suppress(psutil.AccessDenied):
            listeners = [each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
            return [each.ip for each in listeners if each and each.port == port]
        return []

    def _how_to_reach(self, variable: str, log: str) -> str:
        return f"Check {variable}, and that its server is up." if os.environ.get(variable) else self._see(log)

    def _see(self, log: str) -> str:
        return f"See {self._home / 'logs' / f'{log}.log'}, then stop and start `coppice up`."


def _stuck_runs() -> Diagnosis:
    from webapp.jobs.models import Status
    from webapp.monitoring.instance import running_runs
    from webapp.runs.models import Run

    now, running, queued = timezone.now(), running_runs(), Run.objects.filter(status=Status.QUEUED)
    if lapsed := list(running.filter(lease_expires_at__lt=now - LONG_LAPSED)):
        remedy = "Start `coppice up` or a worker, either of which recovers abandoned runs."
        return Diagnosis("fail", f"No worker holds run {_ids(lapsed)}.", remedy)
    if slow := list(running.filter(kind=Run.Kind.TRAINING, progressed_at__lt=now - LONG_WITHOUT_A_STEP)):
        remedy = "The run's page says what it awaits, and has its logs."
        return Diagnosis("warn", f"No step for half an hour in run {_ids(slow)}.", remedy)
    if old := list(queued.filter(created_at__lt=now - LONG_QUEUED).order_by("id")):
        remedy = "Free or add the devices that it waits for."
        return Diagnosis(
            "warn", f"Queued, and over an hour old: run {_ids(old)}. {old[0].phase}".strip(), remedy
        )
    return Diagnosis("ok", f"{running.count()} running, {queued.count()} queued, none stuck")


def _ids(runs: Sequence[Model]) -> str:
    return ", ".join(str(run.pk) for run in runs)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
