"""A small shop's database."""

import sqlite3
from contextlib import closing
from pathlib import Path

SCHEMA = "products(name, category, color, price, stock)"
MAX_INSTRUCTIONS = 1_000_000


def query(sql: str) -> str:
    """The rows as text, or the error. Each call gets a copy, since the model may write anything."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(Path(__file__).with_name("shop.sql").read_text())
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        database.set_progress_handler(lambda: True, MAX_INSTRUCTIONS)
        try:
            return "\n".join(", ".join(map(str, row)) for row in database.execute(sql).fetchmany(5))
        except (sqlite3.Error, ValueError) as error:
            return f"Error: {error}"
