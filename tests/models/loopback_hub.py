"""As much of the Hugging Face hub's HTTP interface as a download uses, with faults to order."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.downloads = []
        self.gated = False
        self.xet = False
        """Send downloads to a Xet server, which never answers."""
        self.stall = None
        """A file whose download stops halfway."""
        self.lengths = {}
        """Sizes to claim in the listing, by file name."""
        self.stalled = threading.Event()
        self.hung_up = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()

    def publish(self, repo, files, branch="main"):
        """Commit `files`, a folder or a dict of names and bytes."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        self.refs.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    def cached(self, pattern):
        return sorted(path.name for path in (self.cache / "hub").rglob(pattern))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        match [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]:
            case ["api", "models", owner, name, "revision", revision]:
                self._listing(f"{owner}/{name}", revision)
            case [_, _, "resolve", commit, *path]:
                self._file(commit, "/".join(path))
            case ["xet-token"]:
                grant = {"casUrl": f"{hub.url}/cas", "accessToken": "test", "exp": 4_000_000_000}
                headers = {
                    "X-Xet-Cas-Url": grant["casUrl"],
                    "X-Xet-Access-Token": grant["accessToken"],
                    "X-Xet-Token-Expiration": grant["exp"],
                }
                self._reply(200, json.dumps(grant).encode(), headers)
            case ["cas", *_]:
                self._hang()
            case _:
                self._reply(404)

    do_HEAD = do_GET

    def _listing(self, repo, revision):
        hub = self.server
        if repo not in hub.refs:
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in hub.refs[repo]:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = hub.refs[repo][revision]
        files = [
            {"rfilename": name, "size": hub.lengths.get(name, len(data))}
            for name, data in hub.commits[commit].items()
        ]
        return self._reply(200, json.dumps({"id": repo, "sha": commit, "siblings": files}).encode())

    def _file(self, commit, name):
        hub = self.server
        if hub.gated:
            return self._reply(403, headers={"X-Error-Code": "GatedRepo"})
        data = hub.commits[commit][name]
        digest = hashlib.sha256(data).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest}"'}
        if hub.xet:
            headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
        if self.command == "GET":
            hub.downloads.append(name)
            if name == hub.stall:
                self._reply(200, data[: len(data) // 2], headers | {"Content-Length": len(data)})
                return self._hang()
        return self._reply(200, data, headers)

    def _hang(self):
        self.server.stalled.set()
        try:
            self.rfile.read(1)
        finally:
            self.server.hung_up.set()

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        # The real hub sends such a warning to anonymous clients, and the client prints it.
        defaults = {"Content-Length": len(body), "X-HF-Warning": "unauthenticated; Set HF_TOKEN."}
        for name, value in (defaults | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A cancelled client.
            super().handle()

    def log_message(self, *_):
        pass
