from django.urls import include, path, re_path
from rest_framework.routers import SimpleRouter

from webapp.accounts import api as accounts
from webapp.api.docs import DocsView, SchemaView
from webapp.api.views import UnknownRoute
from webapp.automation import urls as automation_urls
from webapp.bench import urls as bench_urls
from webapp.environments import urls as environments_urls
from webapp.environments.api import records as environments
from webapp.insights import urls as insights_urls
from webapp.launching import urls as launching_urls
from webapp.monitoring.health import healthz
from webapp.projects import urls as projects_urls
from webapp.runs import api as runs
from webapp.serving import urls as serving_urls
from webapp.trajectories import api as trajectories
from webapp.trajectories import urls as trajectories_urls
from webapp.workers import api as workers

router = SimpleRouter(use_regex_path=False)
router.register("tokens", accounts.Tokens)
router.register("datasets", environments.Datasets)
router.register("environments", environments.Environments)
router.register("connection-tests", environments.ConnectionTests)
router.register("runs", runs.Runs)
router.register("checkpoints", runs.Checkpoints)
router.register("exports", runs.Exports)
router.register("rollouts", trajectories.Rollouts)
router.register("workers", workers.Workers)

version_1 = [
    *automation_urls.api,
    *bench_urls.api,
    *environments_urls.api,
    *insights_urls.api,
    *launching_urls.api,
    *projects_urls.api,
    *serving_urls.api,
    *trajectories_urls.api,
    *router.urls,
    path("datasets/<int:pk>/rows/", environments.Rows.as_view(), name="dataset-rows"),
    path("environments/<int:pk>/revisions/", environments.Revisions.as_view(), name="environment-revisions"),
    path("runs/<int:pk>/metrics/", runs.Metrics.as_view(), name="run-metrics"),
    path("runs/<int:pk>/evals/", runs.Evals.as_view(), name="run-evals"),
    path("runs/<int:pk>/parts/", runs.Parts.as_view(), name="run-parts"),
    path("runs/<int:pk>/events/", runs.Events.as_view(), name="run-events"),
    path("runs/<int:pk>/checkpoints/", runs.RunCheckpoints.as_view(), name="run-checkpoints"),
    path("runs/<int:pk>/rollouts/", trajectories.RunRollouts.as_view(), name="run-rollouts"),
    path("schema/", SchemaView.as_view(), name="schema"),
    path("docs/", DocsView.as_view(url_name="api:schema"), name="docs"),
    re_path("", UnknownRoute.as_view()),
]

urlpatterns = [
    path("healthz", healthz, name="healthz"),
    path("api/v1/", include((version_1, "api"))),
]
