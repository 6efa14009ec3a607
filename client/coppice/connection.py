"""Requests to one server: retries, pages and downloads."""

import logging
import random
import re
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx

from coppice.errors import ApiError, CoppiceError, Unreachable, refusal
from coppice.records import Json
from coppice.threads import pause

TIMEOUT = httpx.Timeout(30, connect=5, pool=300)
UPLOAD_TIMEOUT = httpx.Timeout(600, connect=5)
# An idle connection is dropped before the server's 5 s, so that no request meets one that is closing.
LIMITS = httpx.Limits(max_connections=32, max_keepalive_connections=32, keepalive_expiry=2)
RATE_LIMIT_SECONDS = 300
WARNED_NAME_CHARS = 60
OUTAGES = (502, 503, 504)
NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
log = logging.getLogger("coppice")


class Connection:
    """Outlasts an outage of `patience` seconds, once the server has answered: a wrong address fails at once."""

    def __init__(self, url: str, token: str, *, use_proxy: bool, patience: float) -> None:
        self.url, self._token, self._use_proxy, self._patience = url, token, use_proxy, patience
        self._has_answered = self._is_closed = False
        self._sockets: list[weakref.ref[socket.socket]] = []
        self._http = httpx.Client(
            base_url=f"{url}/api/v1/",
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT,
            limits=LIMITS,
            trust_env=use_proxy,
        )

    def copy(self) -> "Connection":
        """One that can be closed by itself."""
        other = Connection(self.url, self._token, use_proxy=self._use_proxy, patience=self._patience)
        other._has_answered = self._has_answered
        return other

    def close(self) -> None:
        """Also breaks off what other threads are waiting for, which closing a socket would not."""
        self._patience, self._is_closed = 0, True
        self._break_off()
        self._http.close()

    def _break_off(self) -> None:
        for reference in self._sockets[:]:
            if (connected := reference()) is not None:
                with suppress(OSError):
                    connected.shutdown(socket.SHUT_RDWR)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """The answer's JSON, or None if it has no body. Takes the options of `send`."""
        return self._json(self.send(method, path, **options))

    def _json(self, response: httpx.Response) -> Any:
        try:
            return None if response.status_code == httpx.codes.NO_CONTENT else response.json()
        except ValueError:
            raise CoppiceError(f"{self.url} does not answer as Coppice does.") from None

    def send(
        self,
        method: str,
        path: str,
        *,
        repeatable: bool = False,
        patient: bool = True,
        stream: bool = False,
        **options: Any,
    ) -> httpx.Response:
        """A write is sent again only if it is `repeatable`, or if the server cannot have acted on it."""
        started, outage, delay = time.monotonic(), None, 0.25
        while True:
            try:
                response = self._send_once(method, path, stream, options)
            except httpx.TransportError as error:
                problem = f"{self.url} does not answer: {error}"
                asked, is_safe = None, isinstance(error, NEVER_SENT)
            else:
                if response.is_success:
                    self._has_answered = True
                    if warning := response.headers.get("Warning"):  # Such as of a misspelt parameter.
                        log.warning("%s", warning.removeprefix("299 - ").strip('"'))
                    return response
                asked = _retry_after(response)
                if response.status_code == httpx.codes.TOO_MANY_REQUESTS and patient:
                    seconds = 5 if asked is None else max(1, asked)
                    if time.monotonic() + seconds - started < RATE_LIMIT_SECONDS:
                        log.warning("The server limits the rate of requests. Waiting %g s.", seconds)
                        pause(seconds)
                        continue
                if response.status_code not in OUTAGES:
                    raise refusal(response)
                problem, is_safe = str(refusal(response)), False
            is_safe = is_safe or repeatable or method.upper() in ("GET", "HEAD", "PUT")
            if not (is_safe and patient and self._has_answered and self._patience):
                raise Unreachable(problem)
            outage = outage or time.monotonic()
            if (left := outage + self._patience - time.monotonic()) <= 0:
                raise Unreachable(f"{problem}\nIt was tried for {self._patience:g} s.")
            # Jittered, so that a server which comes back is not met by all at once.
            pause(min(left, max(asked or 0, delay * random.uniform(1, 1.25))))
            delay = min(2 * delay, 2)

    def _send_once(self, method: str, path: str, stream: bool, options: Json) -> httpx.Response:
        if self._is_closed:
            raise CoppiceError("The client is closed.")
        request = self._http.build_request(method, path, extensions={"trace": self._note_socket}, **options)
        response = self._http.send(request, stream=stream)
        if not response.is_success:
            response.read()
        return response

    def _note_socket(self, event: str, facts: Json) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            connected = facts["return_value"].get_extra_info("socket")
            self._sockets.append(weakref.ref(connected, self._sockets.remove))
            if self._is_closed:
                self._break_off()

    def each(self, path: str, **filters: Any) -> Iterator[Json]:
        """A list's results, page by page. Only the query of `next` is used: a proxy may hide the true address."""
        first = self.send("GET", path, params={"page_size": 1000, **filters})
        _refuse_ignored(path, first, filters)
        page = self._json(first)
        yield from page["results"]
        while page["next"]:
            page = self.request("GET", path, params=httpx.URL(page["next"]).params)
            yield from page["results"]

    def results(self, path: str, **filters: Any) -> list[Json]:
        return list(self.each(path, **filters))

    def record(self, kind: str, number: int) -> Json:
        try:
            return dict(self.request("GET", f"{kind}s/{int(number)}/"))
        except ApiError as error:
            if error.status == httpx.codes.NOT_FOUND:
                raise ApiError(f"There is no {kind} {number} at {self.url}.", error.status) from None
            raise

    @contextmanager
    def download(self, path: str, query: Json) -> Iterator[httpx.Response]:
        try:
            with closing(self.send("GET", path, params=query, stream=True)) as response:
                _refuse_ignored(path, response, query)
                yield response
        except httpx.TransportError as error:
            raise Unreachable(f"The download from {self.url} broke off: {error}") from None


def _refuse_ignored(path: str, response: httpx.Response, filters: Json) -> None:
    """The answer would hold too much, and may be about to be deleted. The server's warning ends with their names."""
    named = re.split(r'[ ,"]+', response.headers.get("Warning", "").rpartition(": ")[2])
    if unknown := [name for name in filters if quote(name[:WARNED_NAME_CHARS], errors="replace") in named]:
        raise CoppiceError(f"GET {path} has no filter named {', '.join(map(repr, unknown))}.")


def _retry_after(response: httpx.Response) -> float | None:
    asked = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"\d{1,9}(\.\d+)?", asked)
        return float(asked) if is_number else parsedate_to_datetime(asked).timestamp() - time.time()
    return None
