from functools import cached_property
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import mixins, serializers

from webapp.jobs.models import Holder
from webapp.projects.api_base import Records
from webapp.workers.models import Worker
from webapp.workers.overview import devices_of, holders


class HolderSerializer(serializers.Serializer[Holder]):
    run = serializers.IntegerField(allow_null=True)
    role = serializers.CharField()


class DeviceSerializer(serializers.Serializer[Any]):
    id = serializers.CharField()
    kind = serializers.CharField(help_text="`cuda`, or `cpu` for a slot.")
    index = serializers.IntegerField()
    name = serializers.CharField()
    memory_bytes = serializers.IntegerField(allow_null=True)
    memory_used_bytes = serializers.IntegerField(allow_null=True)
    utilisation = serializers.FloatField(allow_null=True)
    held_by = HolderSerializer(allow_null=True)


class WorkerSerializer(serializers.ModelSerializer[Worker]):
    is_up = serializers.BooleanField()
    queues = serializers.ListField(child=serializers.CharField())
    devices = serializers.SerializerMethodField()

    class Meta:
        model = Worker
        fields = [
            *("id", "name", "host", "is_up", "seen_at", "queues", "has_vllm", "devices"),
            *("cores", "load", "memory_bytes", "memory_used_bytes"),
        ]

    @cached_property
    def _holders(self) -> dict[str, Holder]:
        return holders()

    @extend_schema_field(DeviceSerializer(many=True))
    def get_devices(self, worker: Worker) -> Any:
        return DeviceSerializer(devices_of(worker, self._holders), many=True).data


class Workers(mixins.ListModelMixin, Records):
    """The machines that take jobs. One that has been silent for a day is forgotten."""

    queryset = Worker.objects.all()
    serializer_class = WorkerSerializer
