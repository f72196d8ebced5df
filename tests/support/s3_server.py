"""An S3 server on 127.0.0.1, and a proxy in front of it that records and breaks requests."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
KEY, SECRET = "dummy-key", "dummy-secret"


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _seaweed(program, folder):
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = _free_ports(len(names))
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *(program, "server", "-s3", "-dir=.", "-s3.config=s3.json"),
        *(f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
        *("-volume.max=64", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    return command, ports


def _moto():
    ports = _free_ports(1)
    return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(ports[0])], ports


@contextmanager
def serve(folder):
    """Run SeaweedFS if `weed` is on PATH or in RELUME_TEST_WEED, or else moto. Give the port."""
    weed = os.environ.get("RELUME_TEST_WEED") or shutil.which("weed")
    command, (port, *others) = _seaweed(weed, folder) if weed else _moto()
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()
        # SeaweedFS puts these here, whatever it is told.
        for other in others:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{other}.sock"):
                leftover.unlink()


def _is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=5):
        return True
    return False


def make_bucket(client, name):
    """A new SeaweedFS fails or holds up parallel parts for a while, so this waits for some."""
    deadline = time.monotonic() + 180
    while True:
        try:
            if not client.exists(name):
                client.call_s3("create_bucket", Bucket=name)
            client.pipe_file(f"{name}/ready", bytes(24 << 20), chunksize=8 << 20)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def client_options(port):
    """What s3fs needs to reach this port and nothing else, and never to try twice.

    It waits long. A server joins an upload's parts within one request, which on a busy machine
    can outlast the 15 seconds that s3fs allows by default.
    """
    return {
        "endpoint_url": f"http://{HOST}:{port}",
        "key": KEY,
        "secret": SECRET,
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {
            "retries": {"total_max_attempts": 1},
            "proxies": {},
            "connect_timeout": 300,
            "read_timeout": 300,
        },
    }


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    size: int


class Proxy(ThreadingHTTPServer):
    """`rule(request)` may give "drop", "drop reply", "cut reply", or a status and an error code."""

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Relay)
        self.upstream, self.port = upstream, self.server_address[1]
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.rule = [], lambda request: None

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, len(body))
        self.server.requests.append(request)
        fault = self.server.rule(request)
        if isinstance(fault, tuple):
            text = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            self.reply(fault[0], [], len(text), text * (self.command != "HEAD"))
            return
        self.close_connection = fault is not None
        if fault == "drop":
            return
        upstream = http.client.HTTPConnection(HOST, self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        data = response.read()
        upstream.close()
        size = response.getheader("Content-Length", len(data))
        if fault != "drop reply":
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
