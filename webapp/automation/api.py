from typing import Any

import django_filters
from django.db.models import QuerySet
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.api.filters import WholeNumber
from webapp.automation.models import Delivery, LaunchKey, Webhook
from webapp.automation.serializers import (
    DeliverySerializer,
    LaunchKeySerializer,
    WebhookSerializer,
    WebhookWithSecretSerializer,
)
from webapp.automation.webhooks import services
from webapp.projects.api_base import Records


class LaunchKeyFilters(django_filters.FilterSet):
    key = django_filters.CharFilter()
    run = WholeNumber()


class LaunchKeys(mixins.ListModelMixin, Records):
    """The idempotency keys under which you have launched runs."""

    queryset = LaunchKey.objects.all()
    serializer_class = LaunchKeySerializer
    filterset_class = LaunchKeyFilters

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return super().filter_queryset(queryset.filter(user=self.user))


class Webhooks(mixins.ListModelMixin, mixins.DestroyModelMixin, Records):
    """URLs that get a signed message when a run ends or a finding appears."""

    queryset = Webhook.objects.all()
    serializer_class = WebhookSerializer

    @extend_schema(responses={201: WebhookWithSecretSerializer})
    def create(self, request: Request) -> Response:
        webhook, secret = services.create_webhook(**self.body(WebhookSerializer), user=self.user)
        return Response({**WebhookSerializer(webhook).data, "secret": secret}, 201)

    def partial_update(self, request: Request, pk: int) -> Response:
        """Turning it off gives up its pending deliveries."""
        webhook = services.change_webhook(
            self.get_object(), **self.body(WebhookSerializer, partial=True), user=self.user
        )
        return Response(WebhookSerializer(webhook).data)

    def perform_destroy(self, instance: Webhook) -> None:
        services.delete_webhook(instance)

    @extend_schema(request=None, responses={200: WebhookWithSecretSerializer})
    @action(["POST"], detail=True)
    def secret(self, request: Request, pk: int) -> Response:
        """Replaces the secret. The old one signs nothing more."""
        webhook = self.get_object()
        return Response({**WebhookSerializer(webhook).data, "secret": services.replace_secret(webhook)})

    @extend_schema(request=None, responses={201: DeliverySerializer})
    @action(["POST"], detail=True)
    def test(self, request: Request, pk: int) -> Response:
        """Queues a `webhook.test` message, which is tried once. Poll the delivery for the result."""
        return Response(DeliverySerializer(services.send_test(self.get_object())).data, 201)


class DeliveryFilters(django_filters.FilterSet):
    webhook = WholeNumber()
    status = django_filters.ChoiceFilter(choices=Delivery.Status.choices)
    type = django_filters.CharFilter()


class Deliveries(mixins.ListModelMixin, Records):
    """Webhooks' messages of the last 30 days, and how each attempt went."""

    queryset = Delivery.objects.all()
    serializer_class = DeliverySerializer
    filterset_class = DeliveryFilters

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return super().filter_queryset(services.readable(queryset))

    @extend_schema(
        request=None, responses={200: DeliverySerializer, 409: OpenApiResponse(description="It is pending.")}
    )
    @action(["POST"], detail=True)
    def resend(self, request: Request, pk: int) -> Response:
        """Queues one more attempt, with the same `webhook-id` and body."""
        return Response(DeliverySerializer(services.send_again(self.get_object())).data)
