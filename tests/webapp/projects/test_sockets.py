import json
import re

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.webapp.projects.conftest import person
from webapp import routing
from webapp.runs.models import Run


def test_every_socket_needs_a_role_for_as_long_as_it_is_open(server, project, elsewhere):
    patterns = [str(route.pattern) for route in routing.routes if route.callback is not routing.refuse]
    assert patterns
    outsider = person("outsider", {elsewhere: "owner"}, is_staff=True)
    for number, pattern in enumerate(patterns):
        path = re.sub(r"\(\?P<run_id>.*?\)", str(Run.objects.get().pk), pattern.strip("^$"))
        address, viewer = f"ws://{server}/{path}", person(f"viewer{number}", {project: "viewer"})
        for headers in ({}, outsider.bearer):
            with pytest.raises(InvalidStatus, match="403"):
                connect(address, additional_headers=headers, proxy=None, open_timeout=60)
        with connect(address, additional_headers=viewer.bearer, proxy=None, open_timeout=60) as socket:
            assert json.loads(socket.recv(timeout=60))["seq"] == 1
            viewer.user.memberships.all().delete()
            with pytest.raises(ConnectionClosed):
                while True:
                    socket.recv(timeout=60)
