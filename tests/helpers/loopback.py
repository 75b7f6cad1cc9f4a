"""A small HTTP server on a free loopback port, for stand-ins."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def serving(answer, port=0):
    """`answer(request, body)` gives (status, content, headers), or None to drop the connection. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            answered = answer(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            if answered is None:
                return
            status, content, headers = answered
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(ConnectionError):  # the client has stopped waiting
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_POST = do_HEAD = respond

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
