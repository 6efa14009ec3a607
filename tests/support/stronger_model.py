"""An OpenAI-compatible server on a loopback port, as strict about a conversation as OpenAI's own."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-strong-0123456789"


def adds_with_a_tool(request):
    """Solves `a + b`, but for a = 0, where it is wrong."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return {"content": last["content"], "reasoning_content": "The tool knows."}
    a, b = map(int, re.findall(r"\d+", last["content"]))
    if not a or "tools" not in request:
        return {"content": str(a + b) if a else "No idea."}
    function = {"name": "add", "arguments": json.dumps({"b": b, "a": a})}
    return {"content": None, "tool_calls": [{"id": f"own-{a}", "type": "function", "function": function}]}


class StrongerModel(ThreadingHTTPServer):
    """Gives each of `refusals` in turn, as a status, headers and a text, and then what `reply` makes of a request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply, self.refusals, self.requests, self.times = adds_with_a_tool, [], [], []

    def answer(self, path, key, request):
        self.requests.append(request)
        self.times.append(time.monotonic())
        if path != "/v1/chat/completions" or key != f"Bearer {KEY}":
            return 401, {}, f"Incorrect API key provided: {key}"
        if self.refusals:
            return self.refusals.pop(0)
        if not is_paired(request["messages"]):
            return 400, {}, "Each tool call needs its arguments as text, and a result with its id."
        message = {"role": "assistant", **self.reply(request)}
        choice = {"finish_reason": message.pop("finish_reason", "stop"), "message": message}
        return (
            200,
            {},
            json.dumps({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}),
        )


def is_paired(messages):
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    answered = [message.get("tool_call_id") for message in messages if message["role"] == "tool"]
    as_text = all(isinstance(call["function"]["arguments"], str) for call in calls)
    return as_text and [call["id"] for call in calls] == answered


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, headers, text = self.server.answer(self.path, self.headers["Authorization"], request)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def stronger_model():
    with StrongerModel() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
