import signal
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from tests.support.models import save_tiny_model

HAS_SERVICE = find_spec("django") is not None  # A bare GPU machine tests `rollouts` and `trainer` alone.
if HAS_SERVICE:
    from tests.support.instance import instance  # noqa: F401
    from tests.support.services import django_db_modify_db_settings, services  # noqa: F401
    from webapp.local.programs import provide_bubblewrap

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored, which the commands that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if HAS_SERVICE:
        provide_bubblewrap()


def pytest_make_parametrize_id(val, argname):
    # Archives and workbooks hold the time of day, and every test process must arrive at the same ids.
    return f"{argname}-bytes" if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama with random weights and a chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))
