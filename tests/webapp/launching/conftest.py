from tests.support.records import environment, owner, run  # noqa: F401
from tests.webapp.api.conftest import api, bearer  # noqa: F401
