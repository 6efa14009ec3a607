"""Brings Django up inside a command, once the addresses of its services are known."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import django
from django.core.management import call_command
from django.db import Error as DatabaseError
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from rollouts.errors import CoppiceError
from webapp.local.locks import home_in_use
from webapp.local.services import Services, running_services


def set_up_django(home: Path, services: Services | None = None) -> None:
    """Child processes inherit the same settings. Without `services`, those that the home recorded serve."""
    os.environ.update(COPPICE_HOME=str(home), DJANGO_SETTINGS_MODULE="webapp.settings")
    if services:
        os.environ.update(DATABASE_URL=services.database_url, REDIS_URL=services.redis_url)
    django.setup()


def pending_migrations() -> bool:
    executor = MigrationExecutor(connection)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def migrate() -> None:
    try:
        if pending_migrations():
            call_command("migrate", interactive=False, verbosity=0, skip_checks=True)
    except DatabaseError as error:
        raise CoppiceError(f"The database could not be prepared: {error}") from error


@contextmanager
def open_database(home: Path) -> Iterator[None]:
    """The running instance's database, or else the home's own, started for as long as this lasts."""
    with home_in_use(home, unless_running=True) as lock, ExitStack() as started:
        services = None if lock is None else started.enter_context(running_services(home))
        set_up_django(home, services)
        if services:
            migrate()
        try:
            yield
        except DatabaseError as error:
            raise CoppiceError(f"The database does not answer: {error}") from error
