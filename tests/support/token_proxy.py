"""Stands before a real registry, and asks for tokens as Docker Hub and GitHub's registry do."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support.engines import LOGIN


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = bytearray()
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return bytes(data)

    def serve(self):
        server, body, given = self.server, self.body(), self.headers.get("Authorization")
        if self.path.startswith("/token"):
            if given != f"Basic {base64.b64encode(':'.join(LOGIN).encode()).decode()}":
                return self.answer(401)
            (scope,) = parse_qs(urlsplit(self.path).query)["scope"]
            return self.answer(200, json.dumps({"token": scope}).encode())
        scope = "pull" if self.command in ("GET", "HEAD") else "pull,push"
        if not (given or "").startswith(f"Bearer {scope}"):
            challenge = f'Bearer realm="http://{server.host}/token",service="s",scope="{scope}"'
            return self.answer(401, headers={"WWW-Authenticate": challenge})
        if self.command == "PATCH":
            if server.uploads == server.breaks_after:
                return None  # which hangs up
            server.uploads += 1
        headers = {k: v for k, v in self.headers.items() if k in ("Host", "Accept", "Content-Type")}
        real = server.registry.request(self.path[4:], self.command, data=body, headers=headers)
        return self.answer(real.status_code, real.content, real.headers)

    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # a client that tries TLS first
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    do_GET = do_HEAD = do_POST = do_PATCH = do_PUT = serve


@contextlib.contextmanager
def token_proxy(registry):
    """It counts `uploads`, and hangs up on the one that follows `breaks_after` of them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.registry, server.host = registry, f"127.0.0.1:{server.server_port}"
        server.uploads, server.breaks_after = 0, None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
