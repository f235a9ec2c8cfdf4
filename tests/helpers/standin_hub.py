"""A local server that answers as the Hugging Face Hub does, for repositories that are folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


@contextmanager
def serving(root):
    """Serves ROOT/OWNER/NAME. Yields the address, and the list of the files that were fetched."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
            folder = root / name
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            if not files:
                self.answer(b"", 404, **{"X-Error-Code": "RepoNotFound"})
            elif rest.startswith("/tree/"):
                rows = [
                    {"type": "file", "path": each, "size": file.stat().st_size, "oid": COMMIT}
                    for each, file in files.items()
                ]
                self.answer(json.dumps(rows).encode())
            elif path.startswith("/api/"):
                siblings = [{"rfilename": each} for each in files]
                self.answer(json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
            elif file := files.get(rest.split("/", 3)[-1]):
                fetched.extend([str(file.relative_to(root))] * (self.command == "GET"))
                self.answer(file.read_bytes())
            else:
                self.answer(b"", 404, **{"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, body, status=200, **headers):
            self.send_response(status)
            headers |= {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
            for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
