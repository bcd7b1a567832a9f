"""A hub with one private model, org/private. Run it with HOST, PORT and FOLDER; it wants the token in HUB_TOKEN."""

import hashlib
import http.server
import json
import os
import sys
from pathlib import Path

COMMIT = "c0ffee" + "0" * 34


class PrivateHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        allowed = self.headers.get("Authorization") == f"Bearer {os.environ['HUB_TOKEN']}"
        body = self._content() if allowed else b""
        self.send_response(200 if allowed else 401)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def _content(self):
        files = {file.name: file for file in Path(sys.argv[3]).iterdir()}
        if "/resolve/" in self.path:
            return files[self.path.rpartition("/")[2]].read_bytes()
        if "/tree/" in self.path:
            listing = [
                dict(type="file", path=name, size=file.stat().st_size, oid=hashlib.sha1(file.read_bytes()).hexdigest())
                for name, file in files.items()
            ]
            return json.dumps(listing).encode()
        return json.dumps(dict(id="org/private", sha=COMMIT, siblings=[{"rfilename": name} for name in files])).encode()


if __name__ == "__main__":
    with http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), PrivateHub) as server:
        print("listening", flush=True)
        server.serve_forever()
