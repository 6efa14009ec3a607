"""Whether Postgres can be used, and why not."""

import errno
import os
from typing import Literal

from django.db import Error as DatabaseError
from django.db import connection, transaction
from psycopg.errors import DiskFull

DISK_FULL = "The database's disk is full. Free some space on it, and try again."
# So little memory that the rows spill to a file, which needs room on the disk and leaves nothing behind.
PROBE = "SET LOCAL work_mem = '64kB'; SELECT count(*) FROM generate_series(1, 20000)"


def database_state() -> Literal["up", "full", "down"]:
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(PROBE)
    except DatabaseError as error:
        connection.close()
        return "full" if is_disk_full(error) else "down"
    return "up"


def is_disk_full(error: BaseException) -> bool:
    # A new connection that fails for this reason has no SQLSTATE, only the system's own words.
    return isinstance(error.__cause__, DiskFull) or (
        isinstance(error, DatabaseError) and os.strerror(errno.ENOSPC) in str(error)
    )


def describe_outage(error: BaseException) -> str:
    return DISK_FULL if is_disk_full(error) else "The database does not answer."
