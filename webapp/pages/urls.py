from django.contrib.auth.views import LogoutView
from django.urls import path

from webapp.accounts import views as accounts
from webapp.automation import urls as automation_urls
from webapp.bench import urls as bench_urls
from webapp.environments import urls as environments_urls
from webapp.environments.views import connection_tests
from webapp.environments.views import records as environments
from webapp.insights import urls as insights_urls
from webapp.launching import urls as launching_urls
from webapp.projects import urls as projects_urls
from webapp.runs import views as runs
from webapp.serving import urls as serving_urls
from webapp.trajectories import urls as trajectories_urls
from webapp.trajectories.views import rollouts as trajectories
from webapp.workers import views as workers

app_name = "pages"
urlpatterns = [
    *automation_urls.pages,
    *bench_urls.pages,
    *environments_urls.pages,
    *insights_urls.pages,
    *launching_urls.pages,
    *projects_urls.pages,
    *serving_urls.pages,
    *trajectories_urls.pages,
    path("", runs.run_list, name="runs"),
    path("runs/<int:pk>/", runs.run_detail, name="run"),
    path("runs/<int:pk>/checkpoints/", runs.checkpoints, name="run-checkpoints"),
    path("runs/<int:pk>/evaluations/", runs.evaluations, name="run-evaluations"),
    path("runs/<int:pk>/parts/", runs.parts, name="run-parts"),
    path("runs/<int:pk>/priority/", runs.priority, name="run-priority"),
    path("runs/<int:pk>/rollouts/", trajectories.rollout_list, name="run-rollouts"),
    *(
        path(f"runs/<int:pk>/{action}/", runs.control, {"action": action}, name=f"run-{action}")
        for action in runs.CONTROLS
    ),
    path("checkpoints/<int:pk>/export/", runs.export, name="export"),
    path("checkpoints/<int:pk>/pin/", runs.pin, {"pinned": True}, name="pin"),
    path("checkpoints/<int:pk>/unpin/", runs.pin, {"pinned": False}, name="unpin"),
    path("rollouts/<int:pk>/", trajectories.rollout_detail, name="rollout"),
    path("datasets/", environments.dataset_list, name="datasets"),
    path("datasets/new/", environments.upload, name="upload"),
    path("datasets/<int:pk>/", environments.dataset_detail, name="dataset"),
    path("environments/", environments.environment_list, name="environments"),
    path("environments/new/", environments.edit_environment, name="environment-new"),
    path("environments/<int:pk>/", environments.environment_detail, name="environment"),
    path("environments/<int:pk>/edit/", environments.edit_environment, name="environment-edit"),
    path("environments/new/test/", connection_tests.of_form, name="environment-new-test"),
    path("environments/<int:pk>/edit/test/", connection_tests.of_form, name="environment-edit-test"),
    path("environments/<int:pk>/test/", connection_tests.of_saved, name="environment-test"),
    path("connection-tests/<int:pk>/", connection_tests.progress, name="connection-test"),
    path("workers/", workers.worker_list, name="workers"),
    path("sign-in/", accounts.SignIn.as_view(), name="sign-in"),
    path("sign-in/<str:secret>/", accounts.sign_in_by_link, name="sign-in-link"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("account/", accounts.account, name="account"),
    path("account/password/", accounts.set_password, name="password"),
    path("account/tokens/", accounts.create_token, name="tokens"),
    path("account/tokens/<int:pk>/revoke/", accounts.revoke_token, name="token-revoke"),
]
