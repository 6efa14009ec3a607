from tests.support.records import environment, owner, run  # noqa: F401
