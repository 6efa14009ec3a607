"""What each kind of job does in its subprocess: one module, named after its model, with a `perform`."""

from importlib import import_module
from types import ModuleType

from django.utils.text import camel_case_to_spaces


def module_of(model: type) -> ModuleType:
    """Its `perform(lease, secrets)` returns True if the job reached its end, and False if it was interrupted."""
    return import_module(f"{__name__}.{camel_case_to_spaces(model.__name__).replace(' ', '_')}")
