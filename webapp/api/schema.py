"""The parts of the OpenAPI schema that come from pydantic's settings and the table of metrics."""

import functools
from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from pydantic.json_schema import models_json_schema

from rollouts.environment import EnvironmentSpec
from trainer.config import EvaluationConfig, RunConfig
from trainer.metrics.names import STEP_METRICS, Metric

Schema = dict[str, Any]
IF_MATCH = {
    "in": "header",
    "name": "If-Match",
    "schema": {"type": "string"},
    "description": "The `ETag` that came with the record. With it, a newer save is not overwritten.",
}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


@functools.cache
def settings_schemas() -> dict[str, Schema]:
    _, schema = models_json_schema(
        [(RunConfig, "validation"), (EvaluationConfig, "validation"), (EnvironmentSpec, "validation")],
        ref_template=reference("{model}")["$ref"],
    )
    return dict(schema["$defs"])


def step_schema() -> Schema:
    metrics = {name: _metric_schema(metric) for name, metric in STEP_METRICS.items()}
    return {"type": "object", "required": ["step"], "properties": {"step": {"type": "integer"}, **metrics}}


def _metric_schema(metric: Metric) -> Schema:
    number = {"type": ["number", "null"]}
    shape = {"type": ["object", "null"], "additionalProperties": number} if metric.series else number
    return {**shape, "title": metric.title, "description": metric.meaning, "x-unit": metric.unit}


def add_settings(result: Schema, **_: Any) -> Schema:
    """A post-processing hook of drf-spectacular."""
    components = result["components"]["schemas"]
    if shared := components.keys() & settings_schemas().keys():
        raise ValueError(f"Serializers and settings classes share the names {sorted(shared)}.")
    components.update(settings_schemas())
    components["Problems"] = {
        "type": "object",
        "description": "What is wrong with each field, by its dotted name.",
        "additionalProperties": {"type": "array", "items": {"type": "string"}},
    }
    return result


class SchemaWithErrors(AutoSchema):
    def get_operation(self, *args: Any, **kwargs: Any) -> Schema | None:
        operation = super().get_operation(*args, **kwargs)
        if operation:
            problems = {"content": {"application/json": {"schema": reference("Problems")}}}
            responses = operation["responses"]
            responses["400"] = {"description": "Bad input.", **problems}
            responses["401"] = {"description": "No valid token or session."}
            responses["403"] = {"description": "Your role, or a permission that you lack, forbids it."}
            responses["429"] = {
                "description": "Too many requests. Retry-After says how many seconds to wait."
            }
            if self.method in ("PUT", "PATCH"):
                operation.setdefault("parameters", []).append(IF_MATCH)
                responses["412"] = {"description": "The record has changed since it had that ETag."}
            if "requestBody" in operation:
                responses["413"] = {"description": "Input past a limit.", **problems}
        return operation


class BearerScheme(OpenApiAuthenticationExtension):
    target_class = "webapp.accounts.authentication.BearerAuthentication"
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> Schema:
        return {"type": "http", "scheme": "bearer", "description": "`coppice token` prints one."}
