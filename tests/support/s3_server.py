"""An S3 server on 127.0.0.1."""

import json
import os
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from loopback_server import HOST, reserved_ports, running

KEY, SECRET = "dummy-key", "dummy-secret"
_PORT_OPTIONS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


def _seaweed(program, folder, ports):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    return [
        *(program, "server", "-s3", "-dir=.", "-s3.config=s3.json"),
        *(f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
        *("-volume.max=64", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in zip(_PORT_OPTIONS, ports, strict=True)),
    ]


def _moto(port):
    return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)]


@contextmanager
def serve(folder):
    """Run SeaweedFS if `weed` is on PATH or in RELUME_TEST_WEED, or else moto. Give the port."""
    weed = os.environ.get("RELUME_TEST_WEED") or shutil.which("weed")
    with reserved_ports(len(_PORT_OPTIONS)) as ports:
        command = _seaweed(weed, folder, ports) if weed else _moto(ports[0])
        try:
            with running(command, ports[0], folder):
                yield ports[0]
        finally:
            # SeaweedFS puts these here, whatever it is told.
            for port in ports:
                for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                    leftover.unlink()


def make_bucket(client, name):
    """Make it, and wait until the server takes every write.

    SeaweedFS fails or holds up writes in its first 15 seconds, but only once it has stored
    something. So the first write may pass at once, and it is the second that waits them out.
    """
    deadline = time.monotonic() + 180
    while True:
        try:
            if not client.exists(name):
                client.call_s3("create_bucket", Bucket=name)
            client.pipe_file(f"{name}/ready", b"first")
            client.pipe_file(f"{name}/ready", b"second")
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
