from tests.support.records import dataset, environment, owner, run  # noqa: F401
