"""The puppet on a real loopback socket, in threads of the test's own process."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.puppet.over_http import HttpEndpoint, HttpRequest
from tests.support.puppet.threads import ThreadRuntime, complete


class Handler(HttpRequest, BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def begin(self, status, headers):
        self._answered = True
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def write(self, text):
        self.wfile.write(text.encode())

    async def disconnected(self):
        with suppress(OSError):
            self.connection.recv(1)

    def serve(self):
        self._answered = False
        self.body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        complete(self.server.serve(self))
        if not self._answered:
            self.close_connection = True

    do_GET = do_POST = do_DELETE = serve


class HttpPuppet(HttpEndpoint, ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, home, options, port=0):
        ThreadingHTTPServer.__init__(self, ("127.0.0.1", port), Handler)
        HttpEndpoint.__init__(self, ThreadRuntime(), home, options, self.server_port)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, address):
        """The bridge closes connections whenever it likes."""

    def close(self):
        self.shutdown()
        self.server_close()
        self.end_streams()
