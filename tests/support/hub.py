"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits, self.paths = {}, {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, folder, *refs):
        """Commit a folder's files, and move `main` and these other refs to them."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = [x for x in folder.rglob("*") if x.is_file()]
        self.commits[commit] = {str(x.relative_to(folder)): x.read_bytes() for x in files}
        self.refs |= {(name, ref): commit for ref in ("main", commit, *refs)}
        return commit

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(path := unquote(urlsplit(self.path).path))
        route = re.fullmatch(r"(?:/api/models)?/(\w+/[\w.-]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        name, action, ref, file = route.groups() if route else [None] * 4
        if not (commit := self.server.refs.get((name, ref or "main"))):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        if action == "resolve":
            return self._send(
                200, files[file], {"X-Repo-Commit": commit, "ETag": _oid(files[file])}
            )
        tree = [
            {"type": "file", "path": x, "size": len(y), "oid": _oid(y)} for x, y in files.items()
        ]
        siblings = [{"rfilename": x} for x in files]
        about = tree if action == "tree" else {"id": name, "sha": commit, "siblings": siblings}
        return self._send(200, json.dumps(about).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()
