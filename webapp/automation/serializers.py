import json
from typing import Any

from rest_framework import serializers

from webapp.accounts.models import Project
from webapp.api.serializers import Body, name_field
from webapp.automation.models import Delivery, LaunchKey, Topic
from webapp.projects.api_base import id_field


class LaunchKeySerializer(serializers.ModelSerializer[LaunchKey]):
    class Meta:
        model = LaunchKey
        fields = ["id", "key", "fingerprint", "run", "created_at"]


class WebhookSerializer(Body):
    id = serializers.IntegerField(read_only=True)
    name = name_field()
    url = serializers.CharField(help_text="Its host must be in `COPPICE_WEBHOOK_HOSTS`.")
    events = serializers.ListField(
        child=serializers.ChoiceField(Topic.choices), required=False, help_text="All of them, unless set."
    )
    project = id_field(
        Project.objects.all(), required=False, allow_null=True, help_text="Null for every project's runs."
    )
    enabled = serializers.BooleanField(required=False)
    off_reason = serializers.CharField(read_only=True, help_text="Why Coppice turned it off, if it did.")
    created_by = serializers.IntegerField(source="created_by_id", read_only=True, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)


class WebhookWithSecretSerializer(WebhookSerializer):
    secret = serializers.CharField(help_text="The key of its signatures. It is shown this once.")


class DeliveryAttemptSerializer(serializers.Serializer[Any]):
    at = serializers.DateTimeField()
    seconds = serializers.FloatField()
    status_code = serializers.IntegerField(allow_null=True)
    error = serializers.CharField(allow_blank=True)


class DeliverySerializer(serializers.ModelSerializer[Delivery]):
    attempts = DeliveryAttemptSerializer(many=True)
    payload = serializers.SerializerMethodField()

    class Meta:
        model = Delivery
        fields = [
            *("id", "webhook", "message_id", "type", "summary", "payload", "status"),
            *("attempts", "tries_left", "next_attempt_at", "created_at"),
        ]

    def get_payload(self, delivery: Delivery) -> dict[str, Any]:
        return dict(json.loads(delivery.body))
