from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.accounts.models import ApiToken
from webapp.accounts.services import MAX_TOKEN_DAYS, TOKEN_DAYS
from webapp.api.serializers import Body, name_field, number_field
from webapp.projects.api_base import Records
from webapp.projects.credentials import create_own_token, revoke_token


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
