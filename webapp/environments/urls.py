from django.urls import path

from webapp.api.generics import routes_of
from webapp.environments import api as rest
from webapp.environments.views import data, datasets, records

pages = [
    path("datasets/", datasets.dataset_list, name="datasets"),
    path("datasets/new/", datasets.upload, name="upload"),
    path("datasets/<int:pk>/", datasets.dataset_detail, name="dataset"),
    path("datasets/import/", data.start_import, name="hub-import-new"),
    path("datasets/imports/<int:pk>/", data.follow_import, name="hub-import"),
    path("datasets/<int:pk>/duplicates/", data.duplicates, name="dataset-duplicates"),
    path("datasets/<int:pk>/split/", data.split, name="dataset-split"),
    path("environments/", records.environment_list, name="environments"),
    path("environments/new/", records.edit_environment, name="environment-new"),
    path("environments/<int:pk>/", records.environment_detail, name="environment"),
    path("environments/<int:pk>/edit/", records.edit_environment, name="environment-edit"),
    path("environments/new/test/", records.test_form, name="environment-new-test"),
    path("environments/<int:pk>/edit/test/", records.test_form, name="environment-edit-test"),
    path("environments/<int:pk>/test/", records.test_saved, name="environment-test"),
    path("connection-tests/<int:pk>/", records.follow_test, name="connection-test"),
    path("environments/<int:pk>/preview/", data.preview, name="environment-preview"),
]


api = [
    *routes_of(
        {
            "datasets": rest.Datasets,
            "environments": rest.Environments,
            "file-archives": rest.FileArchives,
            "connection-tests": rest.ConnectionTests,
            "hub-imports": rest.HubImports,
            "prompt-previews": rest.PromptPreviews,
        }
    ),
    path("datasets/<int:pk>/rows/", rest.Rows.as_view(), name="dataset-rows"),
    path("environments/<int:pk>/revisions/", rest.Revisions.as_view(), name="environment-revisions"),
    path("datasets/<int:pk>/duplicates/", rest.DatasetActions.as_view({"get": "duplicates"})),
    path("datasets/<int:pk>/deduplicate/", rest.DatasetActions.as_view({"post": "deduplicate"})),
    path("datasets/<int:pk>/split/", rest.DatasetActions.as_view({"post": "split"})),
    path("environments/<int:pk>/data-check/", rest.DataChecks.as_view({"get": "retrieve"})),
]
