from tests.support.records import owner, run  # noqa: F401
