"""Reads JSON bodies, and refuses what later code could not store or walk."""

import json
import math
from collections.abc import Mapping
from typing import IO, Any

from django.conf import settings
from rest_framework.exceptions import ParseError
from rest_framework.parsers import JSONParser

from rollouts.errors import TooLarge
from webapp.api.body_limit import too_large
from webapp.tables.table import nests_deeper

MAX_DEPTH = 64
TOO_DEEP = f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels."


class BoundedJSONParser(JSONParser):
    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        content = stream.read(limit + 1)
        if len(content) > limit:
            raise TooLarge({"": too_large("body", limit)})
        try:
            data = json.loads(content, parse_float=_finite, parse_constant=_finite)
        except ValueError as error:
            raise ParseError(f"This is not valid JSON: {error}.") from None
        except RecursionError:
            raise ParseError(TOO_DEEP) from None
        if not isinstance(data, dict):
            raise ParseError("The body must be a JSON object.")
        if nests_deeper(data, MAX_DEPTH):
            raise ParseError(TOO_DEEP)
        return data


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number
