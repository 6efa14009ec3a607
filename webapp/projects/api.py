from typing import Any

import django_filters
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.accounts.models import Project
from webapp.api.filters import WholeNumber
from webapp.api.generics import ListWithin
from webapp.api.serializers import Body, name_field
from webapp.housekeeping.api import Deletes
from webapp.projects import services
from webapp.projects.api_base import Records
from webapp.projects.code import may_write_code
from webapp.projects.models import AuditEntry, Membership, Role
from webapp.projects.scope import role_in

LAST_OWNER = OpenApiResponse(description="The project would be left without an owner.")


class ProjectSerializer(Body):
    id = serializers.IntegerField(read_only=True)
    name = name_field()
    role = serializers.SerializerMethodField(help_text="Yours. An administrator is an `owner` everywhere.")
    created_at = serializers.DateTimeField(read_only=True)

    def get_role(self, project: Project) -> str:
        return role_in(project.pk) or Role.OWNER  # One that this request has made.


class MemberChangeSerializer(Body):
    role = serializers.ChoiceField(Role.choices)
    writes_code = serializers.BooleanField(
        required=False, help_text="It holds in every project, and only an administrator may change it."
    )


class NewMemberSerializer(MemberChangeSerializer):
    username = serializers.CharField(max_length=150)


class MemberSerializer(serializers.ModelSerializer[Membership]):
    username = serializers.CharField(source="user.username")
    writes_code = serializers.SerializerMethodField()

    class Meta:
        model = Membership
        fields = ["id", "user", "username", "role", "writes_code", "created_at"]

    def get_writes_code(self, membership: Membership) -> bool:
        return may_write_code(membership.user)


class AuditEntrySerializer(serializers.ModelSerializer[AuditEntry]):
    class Meta:
        model = AuditEntry
        fields = [
            *("id", "created_at", "user", "username", "action"),
            *("record_type", "record_id", "record_name", "detail", "via"),
        ]


class Projects(mixins.ListModelMixin, Deletes, Records):
    """The projects that you are in. Every record belongs to one."""

    queryset = Project.objects.all()
    serializer_class = ProjectSerializer

    @extend_schema(responses={201: ProjectSerializer})
    def create(self, request: Request) -> Response:
        """You become its owner."""
        services.check_may_create(self.user)
        project = services.create_project(**self.body(ProjectSerializer), user=self.user)
        return Response(ProjectSerializer(project).data, 201)

    def partial_update(self, request: Request, pk: int) -> Response:
        project = self.get_object()
        name = self.body(ProjectSerializer, partial=True).get("name", project.name)
        return Response(ProjectSerializer(services.rename_project(project, name)).data)

    @extend_schema(request=None, responses={204: None, 409: LAST_OWNER})
    @action(["POST"], detail=True)
    def leave(self, request: Request, pk: int) -> Response:
        """Gives up your role in it."""
        services.remove_member(get_object_or_404(Membership, project=pk, user=self.user))
        return Response(status=204)


class Members(mixins.ListModelMixin, Records):
    """Who is in a project. Only its owners may change that."""

    queryset = Membership.objects.select_related("user")
    serializer_class = MemberSerializer
    ordering = ["id"]

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(project=self._project())

    def _project(self) -> Project:
        return get_object_or_404(Project, pk=self.kwargs["project"])

    @extend_schema(request=NewMemberSerializer, responses={201: MemberSerializer})
    def create(self, request: Request, project: int) -> Response:
        added = services.add_member(self._project(), **self.body(NewMemberSerializer), by=self.user)
        return Response(MemberSerializer(added).data, 201)

    @extend_schema(request=MemberChangeSerializer, responses={200: MemberSerializer, 409: LAST_OWNER})
    def partial_update(self, request: Request, project: int, pk: int) -> Response:
        membership, body = self.get_object(), self.body(MemberChangeSerializer, partial=True)
        return Response(MemberSerializer(services.change_member(membership, **body, by=self.user)).data)

    @extend_schema(responses={204: None, 409: LAST_OWNER})
    def destroy(self, request: Request, project: int, pk: int) -> Response:
        services.remove_member(self.get_object())
        return Response(status=204)


class AuditFilters(django_filters.FilterSet):
    username = django_filters.CharFilter()
    action = django_filters.CharFilter()
    record_type = django_filters.CharFilter()
    record_id = WholeNumber()


class AuditLog(ListWithin):
    """Who launched, stopped or changed what, newest first. For the project's owners."""

    queryset = AuditEntry.objects.all()
    serializer_class = AuditEntrySerializer
    filterset_class = AuditFilters
    parent, parent_lookup, ordering = Project, "project", ["-id"]
