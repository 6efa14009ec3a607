from django.urls import path

from webapp.insights import api as rest
from webapp.insights import views

pages = [
    path("compare/", views.compare, name="compare"),
    path("runs/<int:pk>/health/", views.health, name="run-health"),
    path("runs/<int:pk>/behaviours/", views.behaviours, name="run-behaviours"),
    path("runs/<int:pk>/ledger/", views.ledger, name="run-ledger"),
]
api = [
    path("runs/<int:pk>/health/", rest.Health.as_view(), name="run-health"),
    path("runs/<int:pk>/remedies/", rest.Remedies.as_view(), name="run-remedies"),
    path("runs/<int:pk>/findings/", rest.Findings.as_view(), name="run-findings"),
    path("runs/<int:pk>/behaviours/", rest.Behaviours.as_view(), name="run-behaviours"),
    path("runs/<int:pk>/ledger/", rest.Ledger.as_view(), name="run-ledger"),
    path("runs/<int:pk>/curves/<str:metric>/", rest.Curve.as_view(), name="run-curve"),
    path("runs/<int:pk>/logs/", rest.Logs.as_view(), name="run-logs"),
    path("runs/<int:pk>/logs/<str:name>/", rest.LogPiece.as_view(), name="run-log"),
    path("comparison/", rest.Comparison.as_view(), name="comparison"),
    path("comparison/tasks/", rest.PairedTasks.as_view(), name="comparison-tasks"),
]
