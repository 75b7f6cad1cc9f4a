"""As much of the Hub's HTTP interface as its own client needs to publish and download, on loopback."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_PlantedTokenOfTheTester"
OWNER = "tester"
_LARGE = (".safetensors", ".gguf")
_ID = r"(?P<name>[\w.-]+/[\w.-]+?)"


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=dict)  # each one's files, by its hash
    last_title: str = "initial commit"

    def at(self, revision="main"):
        return (
            next(reversed(self.commits.items()), ("0" * 40, {}))
            if revision == "main"
            else (revision, self.commits[revision])
        )

    @property
    def files(self):
        return self.at()[1]


def _oid(path, content):
    if path.endswith(_LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.requests = {}, {}, []
        self.faults = []  # (part of a path, what happens to the next request with it: a status, "drop" or "drop after")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(f"{self.command} {path}")
        fault = next((fault for fault in hub.faults if fault[0] in path), None)
        if fault:
            hub.faults.remove(fault)
        what = fault and fault[1]
        if what == "drop":
            return
        status, content, headers = (what, {"error": "Planted fault"}, {}) if isinstance(what, int) else self.route(path)
        if what == "drop after":
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def route(self, path):
        if path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return 200, b"", {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}, {}
        for pattern, answer in (
            ("/api/repos/create", self.create),
            ("/api/validate-yaml", lambda: (200, {"errors": [], "warnings": []}, {})),
            (
                f"/api/models/{_ID}/auth-check/write",
                lambda name: (200 if name.startswith(f"{OWNER}/") else 403, {}, {}),
            ),
            (f"/api/models/{_ID}/preupload/main", self.preupload),
            (rf"/{_ID}\.git/info/lfs/objects/batch", self.batch),
            (f"/api/models/{_ID}/commit/main", self.commit),
            (f"/api/models/{_ID}/commits/main", self.history),
            (rf"/api/models/{_ID}(/revision/(?P<revision>\w+))?", self.info),
            (rf"/api/models/{_ID}/tree/(?P<revision>\w+)", self.tree),
            (rf"/{_ID}/resolve/(?P<revision>\w+)/(?P<file>.+)", self.resolve),
        ):
            if match := re.fullmatch(pattern, path):
                parts = {key: value for key, value in match.groupdict().items() if value}
                if "name" in parts and parts["name"] not in self.server.repositories:
                    return 404, {}, {"X-Error-Code": "RepoNotFound"}
                if parts.get("revision", "main") not in ("main", *(self.commits(parts["name"]) if parts else ())):
                    return 404, {}, {"X-Error-Code": "RevisionNotFound"}
                return answer(**parts)
        return 404, {"error": "No such route"}, {}

    def commits(self, name):
        return self.server.repositories[name].commits

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != OWNER:
            return 403, {"error": "You don't have the rights to create a model under this namespace"}, {}
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(
            name, Repository(asked.get("visibility") == "private" or asked.get("private", False))
        )
        return status, {"url": f"{self.server.url}/{name}"}, {}

    def preupload(self, name):
        held, answers = self.server.repositories[name].files, []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            mode, oid = "lfs" if path.endswith(_LARGE) else "regular", _oid(path, held[path]) if path in held else None
            answers.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        return 200, {"files": answers}, {}

    def batch(self, name):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/blobs/new"}}}
        objects = [
            each | ({} if each["oid"] in self.server.blobs else upload) for each in json.loads(self.body)["objects"]
        ]
        return 200, {"transfer": "basic", "objects": objects}, {}

    def commit(self, name):
        files = dict(self.server.repositories[name].files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "deletedFile":
                del files[value["path"]]
            elif key == "header":
                self.server.repositories[name].last_title = value["summary"]
            else:
                is_large = key == "lfsFile"
                files[value["path"]] = (
                    self.server.blobs[value["oid"]] if is_large else base64.b64decode(value["content"])
                )
        sha = hashlib.sha1(f"{len(self.commits(name))}".encode() + self.body).hexdigest()
        self.commits(name)[sha] = files
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha}, {}

    def history(self, name):
        repository = self.server.repositories[name]
        last = {"id": repository.at()[0], "title": repository.last_title, "message": "", "authors": []}
        return 200, [last | {"date": "2026-01-01T00:00:00.000Z"}], {}

    def info(self, name, revision="main"):
        repository = self.server.repositories[name]
        sha, files = repository.at(revision)
        return (
            200,
            {"id": name, "sha": sha, "private": repository.private, "siblings": [{"rfilename": f} for f in files]},
            {},
        )

    def tree(self, name, revision):
        files = self.server.repositories[name].at(revision)[1]
        return 200, [{"type": "file", "path": f, "size": len(c), "oid": _oid(f, c)} for f, c in files.items()], {}

    def resolve(self, name, revision, file):
        sha, files = self.server.repositories[name].at(revision)
        if file not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        return 200, files[file], {"X-Repo-Commit": sha, "ETag": f'"{_oid(file, files[file])}"'}
