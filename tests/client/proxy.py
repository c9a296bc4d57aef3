"""A real HTTP proxy that notes each request, and can break an answer at a chosen place."""

import threading
from collections import namedtuple
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

Request = namedtuple("Request", "method path headers body")


class Proxy(ThreadingHTTPServer):
    """`cut(request)` gives None to pass the answer whole, or the bytes of its body to pass.

    0 loses the answer altogether, after the service has acted. An event stream is cut cleanly, as
    by a proxy that restarts, so that only the missing `end` event tells.
    """

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target = urlsplit(target).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.page_size = None
        self.cut = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def seen(self, method, part):
        return [each for each in self.requests if each.method == method and part in each.path]


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        left = self.server.cut(request)
        if size := self.server.page_size:
            self.path += f"{'&' if '?' in self.path else '?'}limit={size}"
        with closing(HTTPConnection(self.server.target, timeout=120)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            if left != 0:
                with suppress(ConnectionError):
                    self.relay(answer, 2**40 if left is None else left)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = forward

    def relay(self, answer, left):
        self.send_response(answer.status)
        for name in ("Content-Type", "Content-Length"):
            if value := answer.getheader(name):
                self.send_header(name, value)
        chunked = answer.chunked and "event-stream" not in answer.getheader("Content-Type")
        if chunked:
            self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while left and (chunk := answer.read1(min(left, 2**16))):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
            left -= len(chunk)
        if chunked and left:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
