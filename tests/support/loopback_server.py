"""Servers on 127.0.0.1: running one, and a proxy in front of it that breaks requests."""

import http.client
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"


@contextmanager
def reserved_ports(count):
    """Give ports that a server can listen on, and that Linux hands to nobody else meanwhile."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((HOST, 0))
        yield [each.getsockname()[1] for each in sockets]


@contextmanager
def running(command, port, folder, environment=None):
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=output, env=environment
        )
    try:
        deadline = time.monotonic() + 180
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


def _is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=5):
        return True
    return False


def ask(port, method, path, body=None, headers=()):
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response, response.read()


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    size: int
    head: bytes
    """The start of the body."""

    @property
    def is_exclusive(self):
        return self.headers.get("if-none-match") == "*" or "ifGenerationMatch=0" in self.path


class Proxy(ThreadingHTTPServer):
    """Records requests, and breaks those that `rule(request)` picks.

    A rule may give "drop", "drop reply", "cut reply", or a status and an error code. If it gives a
    function, that is called once the server has answered, and a 504 takes the reply's place.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__((HOST, 0), Relay)
        self.upstream, self.port = upstream, self.server_address[1]
        self.one_at_a_time = threading.Lock()
        """The services check a condition and write in one step. Not every emulator does."""
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.rule = [], lambda request: None

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            raise ConnectionError("the client has gone")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, len(body), body[:1000])
        self.server.requests.append(request)
        fault = self.server.rule(request)
        if isinstance(fault, tuple):
            text = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            self.reply(
                fault[0],
                [("x-ms-error-code", fault[1])],
                len(text),
                text * (self.command != "HEAD"),
            )
            return
        self.close_connection = fault is not None
        if fault == "drop":
            return
        with self.server.one_at_a_time if request.is_exclusive else nullcontext():
            response, data = ask(self.server.upstream, self.command, self.path, body, self.headers)
        if response.status >= 500:
            # relume tries again, so a test that counts requests would fail and not show why.
            self.log_message("the server itself answered %d to %s", response.status, self.path)
        size = response.getheader("Content-Length", len(data))
        if callable(fault):
            fault()
            self.reply(504, [], 0, b"")
        elif fault != "drop reply":
            sent = data[: len(data) // 2] if fault == "cut reply" else data
            self.reply(response.status, response.getheaders(), size, sent)

    def reply(self, status, headers, size, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", size)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
