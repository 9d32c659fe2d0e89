"""An HTTP proxy in front of the real S3 server, which records requests and can spoil them."""

import http.client
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from .servers import Server


@dataclass
class Request:
    operation: str
    key: str
    query: dict
    headers: dict
    size: int
    reply_size: int = 0
    is_answered: bool = False  # by the server


@dataclass
class Reply:
    """Answer with an S3 error, without asking the server."""

    status: int
    code: str


RESET, LOSE_REPLY, CORRUPT_BODY, CORRUPT_REPLY = "reset", "lose reply", "corrupt body", "corrupt reply"


def _operation(method, key, query, headers):
    if "uploadId" in query:
        part = "UploadPartCopy" if "x-amz-copy-source" in headers else "UploadPart"
        return {"PUT": part, "POST": "Complete", "DELETE": "Abort", "GET": "ListParts"}[method]
    if "uploads" in query:
        return "Create" if method == "POST" else "ListUploads"
    if method == "GET" and not key:
        return "List"
    return "Delete" if "delete" in query else method.capitalize()


def _flip(data):
    spoiled = bytearray(data)
    spoiled[len(data) // 2] ^= 1
    return bytes(spoiled)


class Proxy:
    """`rule(request)` may block, and returns None to pass the request on, or a fault."""

    def __init__(self, upstream):
        self.requests = []
        self.open_connections = set()
        self.rule = lambda request: None
        self.upstream = urlsplit(upstream.endpoint).netloc
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.proxy = self
        self.server = Server(f"http://127.0.0.1:{self._http.server_port}")
        self._gates = []

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *details):
        for gate in self._gates:
            gate.open()
        self._http.shutdown()
        self._http.server_close()

    def hold(self, matches, then=None):
        """Keep matching requests waiting until the gate is opened, and then apply the fault `then`, if any."""
        gate = Gate()
        self._gates.append(gate)
        self.rule = lambda request: gate.stop(then) if matches(request) else None
        return gate

    def spoil(self, matches, fault, times=None):
        """Returns the list of requests that it has spoiled."""
        spoiled, lock = [], threading.Lock()

        def rule(request):
            with lock:
                if matches(request) and (times is None or len(spoiled) < times):
                    spoiled.append(request)
                    return fault
            return None

        self.rule = rule
        return spoiled

    def bytes_read(self, prefix=""):
        return sum(request.reply_size for request in self.requests if request.key.startswith(prefix))

    def bytes_sent(self):
        return sum(request.size for request in self.requests)


class Gate:
    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()

    def stop(self, then):
        if self._opened.is_set():
            return None
        self.reached.set()
        self._opened.wait(600)
        return then

    def await_request(self, seconds=120):
        assert self.reached.wait(seconds), "no request reached the gate"

    def open(self):
        self._opened.set()


class _Http(ThreadingHTTPServer):
    request_queue_size = 2048

    def handle_error(self, request, client_address):
        """Clients get killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    def log_message(self, *arguments):
        """`Proxy.requests` is the log."""

    def setup(self):
        self.server.proxy.open_connections.add(self)
        super().setup()

    def finish(self):
        self.server.proxy.open_connections.discard(self)
        if self.upstream:
            self.upstream.close()
        super().finish()

    def _serve(self):
        proxy, size = self.server.proxy, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if self.headers.get("Transfer-Encoding") == "chunked":  # as pyarrow sends it
            while count := int(self.rfile.readline(), 16):
                body += self.rfile.read(count + 2)[:count]
                size += count
            self.rfile.readline()
            del self.headers["Transfer-Encoding"]
        if len(body) < size:
            return self._reset()
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        key, query = unquote(url.path).lstrip("/").partition("/")[2], parse_qs(url.query, keep_blank_values=True)
        request = Request(_operation(self.command, key, query, headers), key, query, headers, size)
        proxy.requests.append(request)
        fault = proxy.rule(request)
        if fault == RESET:
            return self._reset()
        if isinstance(fault, Reply):
            text = f"<Error><Code>{fault.code}</Code><Message>Injected</Message></Error>".encode()
            return self._answer(fault.status, [("Content-Length", str(len(text)))], text)
        headers.pop("expect", None)
        status, reply_headers, data = self._forward(_flip(body) if fault == CORRUPT_BODY else body, headers)
        request.reply_size, request.is_answered = len(data), True
        if fault == LOSE_REPLY:
            return self._reset()
        return self._answer(status, reply_headers, _flip(data) if fault == CORRUPT_REPLY else data)

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = _serve

    def _forward(self, body, headers):
        self.upstream = self.upstream or http.client.HTTPConnection(self.server.proxy.upstream, timeout=120)
        self.upstream.request(self.command, self.path, body, headers)
        reply = self.upstream.getresponse()
        data = reply.read()
        kept = [pair for pair in reply.getheaders() if pair[0].lower() not in ("transfer-encoding", "connection")]
        if reply.getheader("Content-Length") is None:
            kept.append(("Content-Length", str(len(data))))
        return reply.status, kept, data

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _reset(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
