"""As much of a REST client as the command line needs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from rollouts.errors import CoppiceError
from rollouts.runtime.retries import raises, retried, retry_after
from webapp.home import instance_home
from webapp.local.locks import running_url
from webapp.local.support import tell

TIMEOUT = httpx.Timeout(30, connect=5)
UPLOAD_TIMEOUT = httpx.Timeout(600, connect=5)
PATIENCE_SECONDS = 30
RATE_LIMIT_SECONDS = 300
KEPT_TOKEN_SECONDS = 30 * 86_400
T = TypeVar("T")


class Unreachable(CoppiceError):
    """The server does not answer, which may pass."""


class Refused(CoppiceError):
    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        try:
            lines = [
                text if isinstance(text, str) else f"{field}: {' '.join(text)}"
                for field, text in response.json().items()
            ]
        except (ValueError, AttributeError, TypeError):
            lines = [f"{response.url} answered {response.status_code} {response.reason_phrase}."]
        super().__init__("\n".join(lines))


class Client:
    def __init__(self, url: str, token: str, *, use_proxy: bool) -> None:
        self.url = url
        headers = {"Authorization": f"Bearer {token}"}
        self._http = httpx.Client(
            base_url=f"{url}/api/v1/", headers=headers, timeout=TIMEOUT, trust_env=use_proxy
        )

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, **options: Any) -> Any:
        try:
            response = self._send(method, path, **options)
        except httpx.TransportError as error:
            raise Unreachable(f"{self.url} does not answer: {error}") from None
        _check(response)
        try:
            return response.json()
        except ValueError:
            raise CoppiceError(f"{self.url} does not answer as Coppice does.") from None

    def _send(self, method: str, path: str, *, stream: bool = False, **options: Any) -> httpx.Response:
        """Waits for as long as a 429 asks. Such a request was not acted on, so any may be sent again."""

        @retried(_is_throttled, pause=_asked_seconds, seconds=RATE_LIMIT_SECONDS, before_pause=_announce_wait)
        def send() -> httpx.Response:
            return self._http.send(self._http.build_request(method, path, **options), stream=stream)

        return send()

    def each(self, path: str, **filters: Any) -> Iterator[Any]:
        """A list's results, page by page. Only the query of `next` is used: a proxy may hide the true address."""
        page = self.request("GET", path, params={"page_size": 1000, **filters})
        yield from page["results"]
        while page["next"]:
            page = self.request("GET", path, params=httpx.URL(page["next"]).params)
            yield from page["results"]

    def results(self, path: str, **filters: Any) -> list[Any]:
        return list(self.each(path, **filters))

    def run(self, run_id: int) -> dict[str, Any]:
        try:
            return dict(self.request("GET", f"runs/{run_id}/"))
        except Refused as refusal:
            if refusal.status == httpx.codes.NOT_FOUND:
                raise CoppiceError(f"There is no run {run_id} at {self.url}.") from None
            raise

    @contextmanager
    def download(self, path: str, query: dict[str, Any]) -> Iterator[httpx.Response]:
        try:
            with closing(self._send("GET", path, params=query, stream=True)) as response:
                if not response.is_success:
                    response.read()
                    _check(response)
                yield response
        except httpx.TransportError as error:
            raise Unreachable(f"The download from {self.url} broke off: {error}") from None

    def upload(self, path: Path, name: str, project: int | None) -> int:
        fields = {"name": name} if project is None else {"name": name, "project": project}
        with path.open("rb") as file:
            files = {"file": (path.name, file)}
            return int(
                self.request("POST", "datasets/", data=fields, files=files, timeout=UPLOAD_TIMEOUT)["id"]
            )


def _is_throttled(outcome: object) -> bool:
    return isinstance(outcome, httpx.Response) and outcome.status_code == httpx.codes.TOO_MANY_REQUESTS


def _asked_seconds(response: httpx.Response) -> float:
    return 5 if (asked := retry_after(response.headers)) is None else max(1, asked)


def _announce_wait(response: httpx.Response, seconds: float) -> None:
    response.close()
    tell(f"The server limits the rate of requests. Waiting {seconds:g} s.")


def _check(response: httpx.Response) -> None:
    if response.status_code in (502, 503, 504):
        raise Unreachable(str(Refused(response)))
    if not response.is_success:
        raise Refused(response)


def patiently(ask: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Outlasts a restart of the server. Only for requests that are safe to repeat."""
    try:
        return retried(raises(Unreachable), pause=1, seconds=PATIENCE_SECONDS)(ask)(*arguments, **options)
    except Unreachable as error:
        raise Unreachable(f"{error}\nIt was tried for {PATIENCE_SECONDS} s.") from None


@contextmanager
def connect(url: str | None) -> Iterator[Client]:
    """To the instance at `url` with `COPPICE_TOKEN`, or else to the home's running instance."""
    token = os.environ.get("COPPICE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise CoppiceError("COPPICE_TOKEN holds characters that no token has.")
    if url:
        host = _host_of(url)
        if not token:
            raise CoppiceError(
                "With --url or COPPICE_URL, set COPPICE_TOKEN. `coppice token` on the server prints one."
            )
        client = Client(url.rstrip("/"), token, use_proxy=host not in ("127.0.0.1", "localhost", "::1"))
    else:
        home = instance_home()
        if not (url := running_url(home)):
            raise CoppiceError(f"No instance is up in {home}. Start one with `coppice up`, or give --url.")
        client = Client(url, token or _kept_token(home, url), use_proxy=False)
    with closing(client):
        yield client


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise CoppiceError(f"--url or COPPICE_URL should look like http://HOST:PORT, not '{url}'.")


def _kept_token(home: Path, url: str) -> str:
    """One token serves every command of a home. It is replaced early, so that none expires while it follows a run."""
    file = home / "secrets" / "run-token"
    if (
        file.exists()
        and time.time() - file.stat().st_mtime < KEPT_TOKEN_SECONDS
        and (token := file.read_text())
    ):
        with closing(Client(url, token, use_proxy=False)) as client:
            try:
                client.request("GET", "projects/", params={"page_size": 1})
                return token
            except Refused as refusal:
                if refusal.status != httpx.codes.UNAUTHORIZED:
                    raise

    from webapp.cli.tokens import new_owner_token  # Loads Django, which takes a second.

    token = new_owner_token(home, "coppice run")
    file.touch(mode=0o600)
    file.write_text(token)
    return token
