"""Every HTTP route. Each app lists its own, as `pages` and `api`."""

from django.contrib import admin
from django.urls import include, path, re_path

from webapp.accounts import urls as accounts
from webapp.api.generics import DocsView, SchemaView, UnknownRoute
from webapp.automation import urls as automation
from webapp.bench import urls as bench
from webapp.claims import urls as claims
from webapp.curation import urls as curation
from webapp.environments import urls as environments
from webapp.housekeeping import urls as housekeeping
from webapp.images import urls as images
from webapp.insights import urls as insights
from webapp.launching import urls as launching
from webapp.monitoring.views import healthz, metrics
from webapp.projects import urls as projects
from webapp.runs import urls as runs
from webapp.serving import urls as serving
from webapp.trajectories import urls as trajectories
from webapp.workers import urls as workers

APPS = (
    accounts,
    automation,
    bench,
    claims,
    curation,
    environments,
    housekeeping,
    images,
    insights,
    launching,
    projects,
    runs,
    serving,
    trajectories,
    workers,
)
pages = [route for app in APPS for route in app.pages]
api = [
    *(route for app in APPS for route in app.api),
    path("schema/", SchemaView.as_view(), name="schema"),
    path("docs/", DocsView.as_view(url_name="api:schema"), name="docs"),
    re_path("", UnknownRoute.as_view()),
]

urlpatterns = [
    path("admin/", admin.site.urls),
    path("metrics", metrics, name="metrics"),
    path("healthz", healthz, name="healthz"),
    path("api/v1/", include((api, "api"))),
    path("", include((pages, "pages"))),
]
