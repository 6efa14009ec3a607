"""The Celery application. Tasks are acknowledged on receipt: leases, not the broker, say who runs a job."""

import os
import sys
from types import ModuleType
from typing import Any

from celery import Celery
from celery.loaders.app import AppLoader


class Loader(AppLoader):
    """Celery imports from the current folder, where a user's `trainer.py` would take the place of ours."""

    def import_from_cwd(self, module: str, imp: Any = None, package: str | None = None) -> ModuleType:
        imported: ModuleType = self.import_module(module, package)
        return imported


os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
_path = sys.path[:]
app = Celery("coppice", loader=f"{__name__}:Loader", include=["webapp.execution.tasks"])
sys.path[:] = _path  # Its support for Django has put that folder first.
app.config_from_object("django.conf:settings", namespace="CELERY")
