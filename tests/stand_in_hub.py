"""As much of the Hugging Face hub as a download needs, on this machine."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DATE = "2024-01-01T00:00:00.000Z"


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def request_of(number, author):
    about = {"title": "Adding `safetensors` variant of this model", "status": "open"}
    about |= {"repo": {"name": "", "type": "model"}, "isPullRequest": True, "createdAt": DATE}
    return about | {"num": number, "author": {"name": author}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, commits = self.path.partition("?")[0], self.server.commits
        commits[newest := commit_of(self.server.files)] = dict(self.server.files)
        asked = re.search(r"/(?:revision|tree|resolve)/([^/]+)/?(.*)", path) or ["", "main", ""]
        commit, name = newest if asked[1] == "main" else asked[1], asked[2]
        files, headers = commits.get(commit, {}), {"X-Repo-Commit": commit}
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if self.server.name not in path:
            body, headers = b"", {"X-Error-Code": "RepoNotFound"}
        elif path.endswith("/discussions"):
            requests = [
                request_of(number, author) for number, author in enumerate(self.server.requests)
            ]
            body = json.dumps(
                {"count": len(requests), "start": 0, "discussions": requests}
            ).encode()
        elif "/commits/" in path:
            added = self.server.files | [*self.server.requests.values()][int(path[-1])]
            commits[commit_of(added)] = added
            about = {"authors": [], "date": DATE, "title": "", "message": ""}
            body = json.dumps([about | {"id": id} for id in (commit_of(added), newest)]).encode()
        elif not files:
            body, headers = b"", {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            tree = [{"path": n, "oid": digests[n], "size": len(files[n])} for n in files]
            body = json.dumps([entry | {"type": "file"} for entry in tree]).encode()
        elif path.startswith("/api/"):
            about = {"id": self.server.name, "sha": commit}
            body = json.dumps(about | {"siblings": [{"rfilename": n} for n in files]}).encode()
        else:
            body, headers["ETag"] = files[name], digests[name]
        self.send_response(200 if body else 404)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            self.server.halfway(name)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET


@contextlib.contextmanager
def serving(name, files, cache, halfway=lambda name: None, requests=None):
    """Yields the environment of a process that uses it. `halfway` is called within each file.

    `requests` has the files that each author's pull request adds.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.name, server.files, server.halfway, server.commits = name, files, halfway, {}
        server.requests = requests or {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {k: v for k, v in os.environ.items() if k[:3] != "HF_" and "proxy" not in k.lower()}
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            yield kept | {"HF_ENDPOINT": address, "HF_HOME": str(cache)}
        finally:
            server.shutdown()
