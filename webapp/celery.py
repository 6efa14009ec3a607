"""The Celery application. Tasks are acknowledged on receipt: leases, not the broker, say who runs a job."""

import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
app = Celery("coppice", include=["webapp.execution.tasks"])
app.config_from_object("django.conf:settings", namespace="CELERY")
