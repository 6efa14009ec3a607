"""A judge that gives every reply the same verdict, unless it is limiting the rate of requests."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        left = self.server.limited_until - time.monotonic()
        self.server.refusals += left > 0
        self.send_response(429 if left > 0 else 200)
        self.send_header("Retry-After", str(math.ceil(max(0, left))))
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "Score: 5"}}]}).encode())

    def log_message(self, *_):
        pass


class Judge(ThreadingHTTPServer):
    CONCURRENCY = 4

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.limited_until, self.refusals = 0.0, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def reward(self):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return {"kind": "judge", "url": url, "model": "m", "rubric": "Any.", "concurrency": self.CONCURRENCY}

    def handle_error(self, *_):
        """Its callers are killed in mid-request."""

    def close(self):
        self.shutdown()
        self.server_close()
