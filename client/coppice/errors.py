"""The errors that the client raises on purpose."""

import httpx


class CoppiceError(Exception):
    """The root of them all."""


class Unreachable(CoppiceError):
    """The server does not answer, which may pass."""


class RunFailed(CoppiceError):
    """The run that was being followed or played has failed."""


class ApiError(CoppiceError):
    """The server refused a request. `fields` maps each dotted field that is wrong to what is wrong with it."""

    def __init__(self, message: str, status: int = 0, fields: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.fields = status, fields or {}


def refusal(response: httpx.Response) -> ApiError:
    try:
        body = response.json()
        fields = {field: " ".join(texts) for field, texts in body.items() if not isinstance(texts, str)}
        lines = [f"{field}: {fields[field]}" if field in fields else text for field, text in body.items()]
    except (ValueError, AttributeError, TypeError):
        fields, lines = {}, []
    plain = f"{response.url} answered {response.status_code} {response.reason_phrase}."
    return ApiError("\n".join(lines) or plain, response.status_code, fields)
