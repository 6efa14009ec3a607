from django.urls import path

from webapp.api.generics import routes_of
from webapp.bench import api as rest
from webapp.bench import views

pages = [
    path("environments/<int:pk>/bench/", views.bench, name="bench"),
    path("environments/<int:pk>/bench/task/", views.task, name="bench-task"),
    path("environments/<int:pk>/bench/try/", views.try_rewards, name="bench-try"),
    path("reward-trials/<int:pk>/", views.trial, name="reward-trial"),
    path("runs/<int:pk>/rescore/", views.new_rescore, name="rescore-new"),
    path("runs/<int:run>/rescore/<int:pk>/", views.rescore, name="rescore"),
    path("runs/<int:run>/rescore/<int:pk>/stop/", views.stop, name="rescore-stop"),
    path("checkpoints/<int:pk>/fork/", views.fork, name="fork"),
]
api = [
    *routes_of({"reward-trials": rest.Trials, "rescores": rest.Rescores}),
    path("rescores/<int:pk>/groups/", rest.RescoredGroups.as_view(), name="rescore-groups"),
    path("checkpoints/<int:pk>/forks/", rest.Forks.as_view(), name="checkpoint-forks"),
    path("runs/<int:pk>/lineage/", rest.RunLineage.as_view(), name="run-lineage"),
]
