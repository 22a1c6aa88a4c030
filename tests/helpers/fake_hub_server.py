"""A loopback server that implements the subset of the Hugging Face Hub's HTTP protocol that push and pull use."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

WRITE_TOKEN, READ_TOKEN, USER = "hf_fakeWrite", "hf_fakeRead", "ada"
LFS_SUFFIXES = (".safetensors", ".mp4", ".png")
REPO = r"([^/]+/[^/]+)"


class HttpError(Exception):
    def __init__(self, status, message, code=""):
        self.status, self.message, self.code = status, message, code


@dataclass
class Repository:
    private: bool
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    """Maps each commit id to all its files, oldest first."""

    def __post_init__(self):
        self.commit({".gitattributes": b"*.safetensors filter=lfs\n"})

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()] = files

    def resolve(self, revision):
        revision = self.branches.get(revision, revision)
        if revision != "main" and revision not in self.commits:
            raise HttpError(404, "Invalid rev id", "RevisionNotFound")
        return self.head if revision == "main" else revision


def compute_object_id(path, content):
    if path.endswith(LFS_SUFFIXES):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class FakeHubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clear()

    def clear(self):
        self.repos, self.lfs, self.requests = {}, {}, []
        self.failing = {}
        """Maps a substring of a path to the status that requests for it get."""
        self.transient_failures = {}
        """Maps a substring of a path to a list of statuses, each of which one request gets."""

    def publish(self, name, files, **options):
        self.repos.setdefault(name, Repository(**{"private": False} | options)).commit(files)


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        path = unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.requests.append(f"{self.command} {path}")
        routes = {
            "POST /api/repos/create": self.create_repo,
            "DELETE /api/repos/delete": self.delete_repo,
            "POST /api/validate-yaml": lambda: self.reply({}),
            f"POST /api/models/{REPO}/preupload/main": self.handle_preupload,
            rf"POST /{REPO}\.git/info/lfs/objects/batch": self.handle_lfs_batch,
            r"PUT /storage/(\w+)": self.handle_lfs_put,
            f"POST /api/models/{REPO}/commit/main": self.commit,
            f"GET /api/models/{REPO}(?:/revision/(.+))?": self.get_info,
            f"GET /api/models/{REPO}/tree/([^/]+)": self.get_tree,
            f"(?:GET|HEAD) /{REPO}/resolve/([^/]+)/(.+)": self.get_file,
        }
        try:
            for substring, status in self.server.failing.items():
                if substring in path and status == 504:
                    return self.reply(b"<html>Gateway Time-out</html>", status, {"Content-Type": "text/html"})
                if substring in path:
                    raise HttpError(status, "Injected failure")
            for substring, statuses in self.server.transient_failures.items():
                if substring in path and statuses:
                    raise HttpError(statuses.pop(), "Busy")
            if self.token not in ("", WRITE_TOKEN, READ_TOKEN):
                raise HttpError(401, "Invalid credentials in Authorization header")
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, f"{self.command} {path}"):
                    return route(*match.groups())
            raise HttpError(404, "No such route")
        except HttpError as error:
            headers = {"X-Error-Code": error.code, "X-Error-Message": error.message}
            return self.reply({"error": error.message}, error.status, headers)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        pass

    def reply(self, data, status=200, headers=None):
        content = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def get_readable_repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.token):
            raise HttpError(404 if self.token else 401, "Repository not found", "RepoNotFound")
        return repo

    def require_write(self, name):
        if self.token != WRITE_TOKEN or not name.startswith(f"{USER}/"):
            raise HttpError(403 if self.token else 401, "You don't have the rights to write here")

    def get_writable_name(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        self.require_write(name)
        return name

    def create_repo(self):
        request = json.loads(self.body)
        name = self.get_writable_name(request)
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repository(private=request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def delete_repo(self):
        del self.server.repos[self.get_writable_name(json.loads(self.body))]
        self.reply({})

    def handle_preupload(self, name):
        self.require_write(name)
        stored_files = self.get_readable_repo(name).files
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular",
                "shouldIgnore": False,
                "oid": compute_object_id(path, stored_files[path]) if path in stored_files else None,
            }
            for path in (each["path"] for each in json.loads(self.body)["files"])
        ]
        self.reply({"files": files})

    def handle_lfs_batch(self, name):
        self.require_write(name)
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.lfs:
                each["actions"] = {"upload": {"href": f"{self.server.url}/storage/{each['oid']}"}}
        self.reply({"objects": objects})

    def handle_lfs_put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HttpError(400, "The content doesn't match its id")
        self.server.lfs[oid] = self.body
        self.reply({})

    def commit(self, name):
        self.require_write(name)
        repo = self.get_readable_repo(name)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repo.head) != repo.head:
                raise HttpError(412, "A commit has happened since")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.lfs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise HttpError(404, "A file with this name doesn't exist", "EntryNotFound")
        repo.commit(files)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{repo.head}", "commitOid": repo.head})

    def get_info(self, name, revision):
        repo = self.get_readable_repo(name)
        self.reply({"id": name, "sha": repo.resolve(revision or "main"), "private": repo.private})

    def get_tree(self, name, revision):
        repo = self.get_readable_repo(name)
        files = repo.commits[repo.resolve(revision)].items()
        self.reply(
            [
                {"type": "file", "path": path, "size": len(data), "oid": compute_object_id(path, data)}
                for path, data in files
            ]
        )

    def get_file(self, name, revision, path):
        repo = self.get_readable_repo(name)
        if repo.gated:
            raise HttpError(403, "Access is restricted", "GatedRepo")
        commit = repo.resolve(revision)
        if path not in repo.commits[commit]:
            raise HttpError(404, "Entry not found", "EntryNotFound")
        content = repo.commits[commit][path]
        self.reply(content, headers={"X-Repo-Commit": commit, "ETag": f'"{compute_object_id(path, content)}"'})
