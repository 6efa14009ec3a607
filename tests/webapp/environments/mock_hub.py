"""The routes of the Hugging Face hub that an import and a push use, on loopback."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

INFO = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/revision/([^/]+))?")
FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
MODEL = re.compile(
    r"(?:/api/models)?/([^/]+/[^/]+?)(?:/(preupload|commit)/main|\.git/info/(lfs)/objects/batch)?"
)
WRITE_TOKEN = "hf_may_write"


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.downloaded = {}, set(), []
        self.models, self.large_files = {}, {}
        """Each model has `private` and `files`."""

    def add(self, name, files, configs=None, revision="main"):
        self.repositories.setdefault(name, {})[revision] = files, configs


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if path.endswith("/auth-check/write"):
            return self.reply({}, 200 if self.headers["Authorization"] == f"Bearer {WRITE_TOKEN}" else 403)
        if path.startswith("/api/models/"):
            model = self.server.models[name := MODEL.fullmatch(path)[1]]
            siblings = [{"rfilename": each} for each in model["files"]]
            return self.reply({"id": name, "private": model["private"], "siblings": siblings})
        name, asked, *file = (
            unquote(part or "main") for part in (INFO.fullmatch(path) or FILE.match(path)).groups()
        )
        if name not in self.server.repositories:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        revisions = self.server.repositories[name]
        revision = next((each for each in revisions if asked in (each, commit_of(each))), None)
        if revision is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files, configs = revisions[revision]
        if not file:
            siblings = [{"rfilename": each, "size": len(content)} for each, content in files.items()]
            card = {"cardData": {"configs": configs}} if configs else {}
            info = {"id": name, "sha": commit_of(revision), "siblings": siblings, **card}
            return self.answer(200, json.dumps(info).encode(), {})
        if name in self.server.gated:
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        self.server.downloaded += file if self.command == "GET" else []
        content = files[file[0]]
        headers = {"X-Repo-Commit": commit_of(revision), "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        return self.answer(200, content, headers)

    do_HEAD = do_GET

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.large_files[hashlib.sha256(content).hexdigest()] = content
        self.reply({})

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), self.server.url
        if self.headers["Authorization"] != f"Bearer {WRITE_TOKEN}":
            return self.reply({"error": "You have read access only."}, 403)
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            is_new = (name := "{organization}/{name}".format(**asked)) not in self.server.models
            self.server.models.setdefault(
                name, {"private": asked.get("visibility") == "private", "files": {}}
            )
            return self.reply({"url": f"{url}/{name}"}, 200 if is_new else 409)
        name, step, is_lfs = MODEL.fullmatch(urlsplit(self.path).path).groups()
        if is_lfs:
            actions = {"actions": {"upload": {"href": f"{url}/large"}}}
            return self.reply({"objects": [each | actions for each in json.loads(body)["objects"]]})
        if step == "preupload":
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = {each: "lfs" if each.endswith(".safetensors") else "regular" for each in paths}
            return self.reply(
                {
                    "files": [
                        {"path": each, "uploadMode": modes[each], "shouldIgnore": False} for each in paths
                    ]
                }
            )
        files = self.server.models[name]["files"]
        for kind, value in (json.loads(line).values() for line in body.splitlines()[1:]):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        return self.reply(
            {"commitUrl": f"{url}/{name}/commit/{commit_of(name)}", "commitOid": commit_of(name)}
        )

    def reply(self, data, status=200):
        self.answer(status, json.dumps(data).encode(), {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


def connect_on_loopback(address, *arguments, connect=socket.create_connection, **options):
    assert address[0] == "127.0.0.1", f"a request to {address[0]} has missed the mock hub"
    return connect(address, *arguments, **options)


@contextmanager
def mock_hub(monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        # This process has read those variables already.
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(socket, "create_connection", connect_on_loopback)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield server
        server.shutdown()
