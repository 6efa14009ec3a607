from django.urls import path
from rest_framework.routers import SimpleRouter

from webapp.environments.api import data as data_api
from webapp.environments.views import data, previews

pages = [
    path("datasets/import/", data.start_import, name="hub-import-new"),
    path("datasets/imports/<int:pk>/", data.follow_import, name="hub-import"),
    path("datasets/<int:pk>/duplicates/", data.duplicates, name="dataset-duplicates"),
    path("datasets/<int:pk>/split/", data.split, name="dataset-split"),
    path("environments/<int:pk>/preview/", previews.preview, name="environment-preview"),
]

router = SimpleRouter(use_regex_path=False)
router.register("hub-imports", data_api.HubImports)
router.register("prompt-previews", data_api.PromptPreviews)

api = [
    *router.urls,
    path("datasets/<int:pk>/duplicates/", data_api.DatasetActions.as_view({"get": "duplicates"})),
    path("datasets/<int:pk>/deduplicate/", data_api.DatasetActions.as_view({"post": "deduplicate"})),
    path("datasets/<int:pk>/split/", data_api.DatasetActions.as_view({"post": "split"})),
    path("environments/<int:pk>/data-check/", data_api.DataChecks.as_view({"get": "retrieve"})),
]
