"""Every route of the real URL table, as a path that names the records which a test has made."""

import re
from typing import NamedTuple

from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.urls import URLResolver, get_resolver, resolve

from webapp.projects.routes import plain, rule_for
from webapp.runs.models import Run

METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE")
READS = METHODS[:3]
PARAMETER = re.compile(r"\(\?P<(\w+)>[^)]*\)|<(?:\w+:)?(\w+)>")
VALUES = {
    "metric": "reward_mean",
    "name": "attempt-1",
    "index": 0,
    "secret": "none",
    "url": "nowhere/",
    "claim": "none",
    "sha256": "0" * 64,
}
INNER_RECORDS = {"rescore": "bench.Rescore", "members": "projects.Membership"}
FOR_ADMINISTRATORS = ("users/",)
NO_RECORD = 10**15


class Route(NamedTuple):
    pattern: str
    path: str
    missing: str
    """The same path with ids that name nothing."""
    model: type | None
    """What it names or, in the admin, lists."""

    @property
    def is_api(self):
        return self.pattern.startswith("api/")

    @property
    def is_admin(self):
        return self.pattern.startswith("admin/")

    @property
    def names_a_record(self):
        return self.path != self.missing


def routes():
    for pattern, view in _patterns(get_resolver(), ""):
        model = getattr(getattr(view, "model_admin", None), "model", None)
        if not model and (rule := rule_for(plain(pattern))) and rule.model:
            model = apps.get_model(rule.model)
        path, missing = (_filled(pattern, model, exists) for exists in (True, False))
        assert resolve(path).func is view, f"{path} does not reach {pattern}"
        yield Route(pattern, path, missing, model)


def _patterns(resolver, prefix):
    for each in resolver.url_patterns:
        pattern = prefix + str(each.pattern).removeprefix("^").removesuffix("$")
        yield from _patterns(each, pattern) if isinstance(each, URLResolver) else [(pattern, each.callback)]


def _filled(pattern, model, exists):
    def value(match):
        name, before = match[1] or match[2], pattern[: match.start()]
        if name in VALUES:
            return str(VALUES[name])
        if name in ("app_label", "content_type_id"):
            return "runs" if name == "app_label" else str(ContentType.objects.get_for_model(Run).pk)
        named = model or Run
        if "<int:" in before and not pattern.startswith("admin/"):
            named = apps.get_model(INNER_RECORDS[before.split("/")[-2]])
        elif not model and not pattern.startswith("admin/"):
            is_known = rule_for(plain(pattern)) or plain(pattern).startswith(FOR_ADMINISTRATORS)
            assert is_known, f"Say in webapp/projects/routes.py who may use {pattern}"
            return str(NO_RECORD)
        return str(named._default_manager.earliest("pk").pk if exists else NO_RECORD)

    return "/" + PARAMETER.sub(value, pattern)


def contents(*ignored):
    """A digest of each table."""
    tables = sorted(
        {model._meta.db_table for model in apps.get_models(include_auto_created=True)} - {*ignored}
    )
    digests = (f"(SELECT md5(string_agg(t::text, '' ORDER BY t::text)) FROM {table} t)" for table in tables)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(digests)}")
        return dict(zip(tables, cursor.fetchone(), strict=True))
