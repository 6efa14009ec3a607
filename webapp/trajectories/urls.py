from django.urls import URLPattern, path

from webapp.trajectories import api as rest
from webapp.trajectories.views import rollouts, search, tasks, tokens

pages: list[URLPattern] = [
    path("runs/<int:pk>/search/", search.search_page, name="run-search"),
    path("runs/<int:pk>/tasks/<int:index>/", tasks.task_page, name="run-task"),
    path("groups/<int:pk>/", rollouts.group_detail, name="group"),
    path("rollouts/<int:pk>/tokens/", tokens.token_page, name="rollout-tokens"),
]
api: list[URLPattern] = [
    path("runs/<int:pk>/groups/", rest.RunGroups.as_view(), name="run-groups"),
    path("runs/<int:pk>/rollouts/curve/", rest.RunCurve.as_view(), name="run-search-curve"),
    path("runs/<int:pk>/rollouts/export/", rest.RunExport.as_view(), name="run-rollouts-export"),
    path("rollouts/export/", rest.AllExport.as_view(), name="rollouts-export"),
    path("groups/<int:pk>/", rest.GroupDetail.as_view(), name="group"),
]
