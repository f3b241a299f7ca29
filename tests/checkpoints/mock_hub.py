"""A hub on the loopback interface, whose every repository holds the files of one folder."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

FAILURES = {
    "gated": (403, "GatedRepo"),
    "unknown": (404, "RepoNotFound"),
    "forbidden": (403, None),
    "mirrored": (404, None),
}


class Server(ThreadingHTTPServer):
    busy = False  # whether someone pushes a commit before each request
    mirror = False  # which lists nothing, and does not say why a file is missing

    def commit_of(self, revision):
        if revision in ("main", "v2"):
            state = f"{revision} {len(self.requests) if self.busy else 0}"
            return hashlib.sha1(state.encode()).hexdigest()
        return revision if len(revision) == 40 else None


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name, revision, file = re.search(r"([^/]+)/resolve/([^/]+)/(.*)", self.path).groups()
        self.server.requests.append(file)
        path, body = self.server.others.get(name, self.server.folder) / file, b""
        status, code = FAILURES.get(name, (404, None if self.server.mirror else "EntryNotFound"))
        commit = self.server.commit_of(revision)
        if not commit:
            code = "RevisionNotFound"
        elif name not in FAILURES and path.exists():
            status, code, body = 200, None, path.read_bytes()
        if self.command == "GET" and "Range" not in self.headers:
            self.server.downloads.append(file)
        headers = {"X-Repo-Commit": commit or "", "ETag": hashlib.sha1(body).hexdigest()}
        self.reply(status, body, headers | ({"X-Error-Code": code} if code else {}))

    def do_GET(self):
        folder, listing = self.server.folder, re.search(r"([^/]+)/tree/", self.path)
        if "/resolve/" in self.path:
            self.do_HEAD()
        elif listing and listing[1] not in FAILURES and not self.server.mirror:
            self.server.requests.append("the listing")
            paths = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            entries = [{"type": "file", "path": path, "size": 0, "oid": ""} for path in paths]
            self.reply(200, json.dumps(entries).encode(), {})
        else:
            self.send_error(404)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a client may want only the start
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """`hub.others` gives some repositories, by the last part of their name, another folder."""
    with Server(("127.0.0.1", 0), Hub) as server:
        server.folder, server.others, server.requests, server.downloads = folder, {}, [], []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
