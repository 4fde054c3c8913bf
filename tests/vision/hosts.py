"""A file server on loopback, which also knows how to be slow, huge and evasive."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.vision.tiny import file_bytes, picture

PICTURE = picture(40, 30)
FILE = file_bytes(PICTURE)


class Host(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, address="127.0.0.1", tls=None):
        super().__init__((address, 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.url = f"http://{address}:{self.port}"
        self.num_connections, self.requests = 0, []
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.num_connections += 1
        return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["host"], self.path))
        url = urlsplit(self.path)
        with suppress(OSError):
            self._answer(url.path, url.query, self.server.released)

    def _answer(self, path, query, released):
        def send(status, *headers, body=b""):
            self.wfile.write("\r\n".join([f"HTTP/1.0 {status} -", *headers, "", ""]).encode())
            self.wfile.write(body)

        match path:
            case "/missing":
                send(404)
            case "/redirect":
                send(302, f"Location: {query}")
            case "/loop":
                send(307, "Location: loop")
            case "/unsized":
                send(200, body=FILE)
            case "/cut":
                send(200, f"Content-Length: {len(FILE)}", body=FILE[:100])
            case "/huge":
                send(200, f"Content-Length: {2**40}")
            case "/endless":
                send(200)
                while not released.is_set():
                    self.wfile.write(bytes(2**16))
            case "/slow-headers" | "/slow-body":
                self.wfile.write(b"HTTP/1.0 200 -\r\n" + b"\r\n" * (path == "/slow-body"))
                while not released.wait(0.02):
                    self.wfile.write(b"x")
            case "/other-protocol":
                self.wfile.write(b"a secret greeting\r\n")
            case _:
                if path == "/held":
                    released.wait()
                send(200, f"Content-Length: {len(FILE)}", body=FILE)

    def log_message(self, *_):
        pass
