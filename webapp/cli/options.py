"""What several commands share. Like them, it imports little until it runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from coppice.connection import Connection

PATIENCE_SECONDS = 30

Url = Annotated[
    str | None, typer.Option(envvar="COPPICE_URL", help="Another instance's address. Needs COPPICE_TOKEN.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@contextmanager
def errors_as_messages(*others: type[Exception]) -> Iterator[None]:
    from rollouts.errors import CoppiceError
    from webapp.local.terminal import complain

    expected: tuple[type[Exception], ...] = (CoppiceError, OSError, *others)
    try:
        yield
    except BrokenPipeError:
        raise  # A reader such as `head` has had enough, and Typer ends quietly.
    except expected as error:
        complain(str(error))
        raise typer.Exit(1) from None


def connection_to(url: str | None) -> "closing[Connection]":
    from coppice.discovery import connect

    return closing(connect(url, None, patience=PATIENCE_SECONDS, option="--url"))


@contextmanager
def connected(url: str | None) -> Iterator["Connection"]:
    from coppice import CoppiceError

    with errors_as_messages(CoppiceError), connection_to(url) as client:
        yield client
