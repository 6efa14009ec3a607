from django.urls import path

from webapp.api.generics import routes_of
from webapp.runs import api as rest
from webapp.runs import table, views

pages = [
    path("", table.run_list, name="runs"),
    path("runs/<int:pk>/", views.run_detail, name="run"),
    path("runs/<int:pk>/checkpoints/", views.checkpoints, name="run-checkpoints"),
    path("runs/<int:pk>/evaluations/", views.evaluations, name="run-evaluations"),
    path("runs/<int:pk>/parts/", views.parts, name="run-parts"),
    path("runs/<int:pk>/priority/", views.priority, name="run-priority"),
    path("runs/<int:pk>/resume/", views.resume, name="run-resume"),
    *(
        path(f"runs/<int:pk>/{action}/", views.control, {"action": action}, name=f"run-{action}")
        for action in views.CONTROLS
    ),
    path("checkpoints/<int:pk>/export/", views.export, name="export"),
    path("checkpoints/<int:pk>/export/new/", views.new_export, name="export-new"),
    path("checkpoints/<int:pk>/pin/", views.pin, {"pinned": True}, name="pin"),
    path("checkpoints/<int:pk>/unpin/", views.pin, {"pinned": False}, name="unpin"),
]
api = [
    *routes_of({"runs": rest.Runs, "checkpoints": rest.Checkpoints, "exports": rest.Exports}),
    path("runs/<int:pk>/metrics/", rest.Metrics.as_view(), name="run-metrics"),
    path("runs/<int:pk>/evals/", rest.Evals.as_view(), name="run-evals"),
    path("runs/<int:pk>/parts/", rest.Parts.as_view(), name="run-parts"),
    path("runs/<int:pk>/changes/", rest.Changes.as_view(), name="run-changes"),
    path("runs/<int:pk>/events/", rest.Events.as_view(), name="run-events"),
    path("runs/<int:pk>/checkpoints/", rest.RunCheckpoints.as_view(), name="run-checkpoints"),
]
