from typing import Any

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.accounts.models import ApiToken, User
from webapp.accounts.services import MAX_TOKEN_DAYS, TOKEN_DAYS
from webapp.api.serializers import Body, name_field, number_field
from webapp.projects.api_base import Records
from webapp.projects.credentials import create_own_token, revoke_token
from webapp.projects.users import deactivate_user, reactivate_user


class TokenOrderSerializer(Body):
    name = name_field()
    days = number_field(
        1,
        MAX_TOKEN_DAYS,
        default=TOKEN_DAYS,
        help_text="How long it lasts. It never outlives the token that asks for it.",
    )


class TokenSerializer(serializers.ModelSerializer[ApiToken]):
    class Meta:
        model = ApiToken
        fields = ["id", "name", "created_at", "expires_at", "last_used_at"]


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(help_text="The secret. It is shown this once.")

    class Meta(TokenSerializer.Meta):
        fields = [*TokenSerializer.Meta.fields, "token"]


class Tokens(mixins.ListModelMixin, mixins.DestroyModelMixin, Records):
    """Your own API tokens."""

    queryset = ApiToken.objects.all()
    serializer_class = TokenSerializer

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(user=self.user)

    def perform_destroy(self, instance: ApiToken) -> None:
        revoke_token(self.user, instance.pk)

    @extend_schema(request=TokenOrderSerializer, responses={201: NewTokenSerializer})
    def create(self, request: Request) -> Response:
        parent = request.auth if isinstance(request.auth, ApiToken) else None
        token, secret = create_own_token(self.user, **self.body(TokenOrderSerializer), parent=parent)
        return Response({**TokenSerializer(token).data, "token": secret}, 201)


class UserSerializer(serializers.ModelSerializer[User]):
    is_administrator = serializers.BooleanField(source="is_superuser")

    class Meta:
        model = User
        fields = ["id", "username", "is_active", "is_administrator", "last_login", "date_joined"]


class UserFilters(django_filters.FilterSet):
    username = django_filters.CharFilter()
    is_active = django_filters.BooleanFilter()


class Users(mixins.ListModelMixin, Records):
    """The instance's accounts. For administrators."""

    queryset = User.objects.all()
    serializer_class = UserSerializer
    filterset_class = UserFilters

    @extend_schema(
        request=None,
        responses={200: UserSerializer, 409: OpenApiResponse(description="It is your own account.")},
    )
    @action(["POST"], detail=True)
    def deactivate(self, request: Request, pk: int) -> Response:
        """Stops their sessions, tokens, websockets and webhooks. What they made stays, and their runs go on."""
        return Response(UserSerializer(deactivate_user(self.get_object(), by=self.user)).data)

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def reactivate(self, request: Request, pk: int) -> Response:
        """Their roles, password and tokens work again. Their webhooks stay off."""
        return Response(UserSerializer(reactivate_user(self.get_object())).data)
