from django.urls import path

from webapp.api.generics import routes_of
from webapp.projects import views
from webapp.projects.api import AuditLog, Members, Projects

pages = [
    path("projects/", views.project_list, name="projects"),
    path("projects/<int:pk>/", views.project_detail, name="project"),
    path("projects/<int:pk>/rename/", views.rename, name="project-rename"),
    path("projects/<int:pk>/leave/", views.leave, name="project-leave"),
    path("projects/<int:pk>/audit-log/", views.audit_log, name="audit-log"),
    path("projects/<int:project>/members/<int:pk>/", views.change_member, name="project-member"),
]
api = [
    *routes_of({"projects": Projects, "projects/<int:project>/members": Members}),
    path("projects/<int:pk>/audit-log/", AuditLog.as_view(), name="audit-log"),
]
