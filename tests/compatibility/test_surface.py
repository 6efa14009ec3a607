"""A program that was written against a release keeps working. See docs/releasing.md."""

import json

import pytest

from tests.compatibility.narrowing import api_breaks, surface_breaks
from tests.compatibility.stored import RELEASES
from tests.compatibility.surface import openapi, surface

CHANGED_DEFAULTS = (".precision.default was 'float32' and is 'auto'",)
"""Each is in the upgrade notes of docs/releasing.md. A stored run has its own value."""
pytestmark = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)


def unexcused(breaks):
    return sorted(each for each in set(breaks) if not each.endswith(CHANGED_DEFAULTS))


def test_the_rest_api_and_the_settings_have_not_narrowed(release):
    released = json.loads((release / "openapi.json").read_text())
    assert not (breaks := unexcused(api_breaks(released, openapi()))), "\n".join(breaks)


def test_urls_commands_variables_python_and_migrations_have_not_narrowed(release):
    released = json.loads((release / "surface.json").read_text())
    assert not (breaks := unexcused(surface_breaks(released, surface()))), "\n".join(breaks)
