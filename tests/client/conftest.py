"""A server that speaks the claims' protocol, and can be told to misbehave as the real one cannot."""

import json
import socket
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import coppice


class Desk:
    def __init__(self):
        self.changed = threading.Condition()
        self.offered, self.held, self.rewards, self.errors, self.renewals = deque(), {}, {}, [], []
        self.requests, self.mishaps = [], {}
        self.claims = self.most_held = self.polls = 0
        self.claim_seconds, self.status, self.last_status = 300, "running", "succeeded"

    def offer(self, count):
        with self.changed:
            self.offered.extend(range(count))
            self.changed.notify_all()

    def withdraw(self, claim):
        with self.changed:
            self.offered.append(self.held.pop(claim))
            self.changed.notify_all()

    def answer(self, path, body):
        match path.strip("/").split("/")[2:]:
            case ["runs", _, "claims"]:
                return self._claim()
            case ["claims", claim, _] if claim not in self.held:
                return 410, {"detail": "Lapsed."}
            case ["claims", claim, "renew"]:
                self.renewals.append(claim)
            case ["claims", claim, "finish"] if "error" in body:
                self.errors.append(body["error"])
                self.withdraw(claim)
            case ["claims", claim, "finish"]:
                self.rewards[self.held.pop(claim)] = body["reward"]
                if not (self.held or self.offered):
                    self.status = self.last_status
                    self.changed.notify_all()
        return 200, {"id": 1, "name": "A run", "status": self.status, "error": "Out of memory"}

    def _claim(self):
        self.polls += 1
        self.changed.wait_for(lambda: self.offered or self.status != "running", 30)
        if not self.offered:
            return (204, None) if self.status == "running" else (410, {"detail": "Ended."})
        self.claims += 1
        self.held[claim := str(self.claims)] = task = self.offered.popleft()
        self.most_held = max(self.most_held, len(self.held))
        names = dict.fromkeys(["api_key", "model", "environment"], "x")
        names["base_url"] = f"http://behind-the-proxy.invalid/gateway/{claim}/v1"
        facts = {"messages": [], "seed": 0, "held_out": False, "claim_seconds": self.claim_seconds}
        return 201, {"id": claim, "task": {"n": task}, **names, **facts}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        desk, body = self.server.desk, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with desk.changed:
            desk.requests.append((self.path, self.headers))
            mishaps = desk.mishaps.get(self.path.strip("/").rpartition("/")[2])
            mishap = mishaps.pop(0) if mishaps else None
            if mishap == "hang up":
                return self.connection.shutdown(socket.SHUT_RDWR)
            status, answer = (mishap, None) if mishap else desk.answer(self.path, json.loads(body or "{}"))
        content = b"" if answer is None else json.dumps(answer).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            self.send_header("Retry-After", 7 if mishap else 0)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


@pytest.fixture
def desk():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.desk = desk = Desk()
        desk.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield desk
        with desk.changed:
            desk.status = "stopped"
            desk.changed.notify_all()
        server.shutdown()


@pytest.fixture
def client(desk):
    with coppice.Client(desk.url, "token") as client:
        yield client


@pytest.fixture
def run(client):
    return client.run(1)


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr("coppice.connection.pause", (taken := []).append)
    return taken
