"""A server on loopback whose every byte is known, for testing Ferrule's own clients."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(**chunk):
    return f"data: {json.dumps(chunk)}\r\n\r\n".encode()


class Mock(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.bodies, self.seen = [], set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "first"}, {"id": "second"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.reply(*self.server.script(body))

    def reply(self, status, data):
        self.server.seen.add((self.path, self.headers["Authorization"]))
        if status:
            self.send_response(status)
            self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def scripted_server(script):
    """`script` takes a request's body, and gives a status and the reply's bytes."""
    with Mock(script) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
