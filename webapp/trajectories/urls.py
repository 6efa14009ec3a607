from django.urls import path

from webapp.api.generics import routes_of
from webapp.trajectories import api as rest
from webapp.trajectories import views

pages = [
    path("runs/<int:pk>/rollouts/", views.rollout_list, name="run-rollouts"),
    path("rollouts/<int:pk>/", views.rollout_detail, name="rollout"),
    path("runs/<int:pk>/search/", views.search_page, name="run-search"),
    path("runs/<int:pk>/tasks/<int:index>/", views.task_page, name="run-task"),
    path("groups/<int:pk>/", views.group_detail, name="group"),
    path("rollouts/<int:pk>/tokens/", views.token_page, name="rollout-tokens"),
]
api = [
    *routes_of({"rollouts": rest.Rollouts}),
    path("runs/<int:pk>/rollouts/", rest.RunRollouts.as_view(), name="run-rollouts"),
    path("runs/<int:pk>/groups/", rest.RunGroups.as_view(), name="run-groups"),
    path("runs/<int:pk>/rollouts/curve/", rest.RunCurve.as_view(), name="run-search-curve"),
    path("runs/<int:pk>/rollouts/export/", rest.RunExport.as_view(), name="run-rollouts-export"),
    path("rollouts/export/", rest.AllExport.as_view(), name="rollouts-export"),
    path("groups/<int:pk>/", rest.GroupDetail.as_view(), name="group"),
]
