"""What the server has stored."""

from typing import Any

Json = dict[str, Any]


class Record:
    """`record` has every field that the REST API gives."""

    def __init__(self, record: Json) -> None:
        self.record = record

    @property
    def id(self) -> int:
        return int(self.record["id"])

    @property
    def name(self) -> str:
        return str(self.record["name"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}: {self.name}>"


class Dataset(Record):
    """Uploaded rows."""


class Environment(Record):
    """Datasets, a prompt, a provider and rewards."""
