from django.urls import path

from webapp.api.generics import routes_of
from webapp.environments.api import data as data_api
from webapp.environments.api import records as records_api
from webapp.environments.views import data, records

pages = [
    path("datasets/", records.dataset_list, name="datasets"),
    path("datasets/new/", records.upload, name="upload"),
    path("datasets/<int:pk>/", records.dataset_detail, name="dataset"),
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
            "datasets": records_api.Datasets,
            "environments": records_api.Environments,
            "connection-tests": records_api.ConnectionTests,
            "hub-imports": data_api.HubImports,
            "prompt-previews": data_api.PromptPreviews,
        }
    ),
    path("datasets/<int:pk>/rows/", records_api.Rows.as_view(), name="dataset-rows"),
    path("environments/<int:pk>/revisions/", records_api.Revisions.as_view(), name="environment-revisions"),
    path("datasets/<int:pk>/duplicates/", data_api.DatasetActions.as_view({"get": "duplicates"})),
    path("datasets/<int:pk>/deduplicate/", data_api.DatasetActions.as_view({"post": "deduplicate"})),
    path("datasets/<int:pk>/split/", data_api.DatasetActions.as_view({"post": "split"})),
    path("environments/<int:pk>/data-check/", data_api.DataChecks.as_view({"get": "retrieve"})),
]
