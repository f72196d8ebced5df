"""Azurite, Microsoft's emulator of Blob Storage, on 127.0.0.1."""

import base64
import os
from contextlib import contextmanager

import pytest

from loopback_server import HOST, reserved_ports, running

ACCOUNT, KEY = "tests", base64.b64encode(b"a made-up key").decode()


@contextmanager
def serve(folder):
    """Run the `azurite-blob` that RELUME_TEST_AZURITE names, and give the port."""
    if not (program := os.environ.get("RELUME_TEST_AZURITE")):
        pytest.skip("RELUME_TEST_AZURITE does not name Azurite's program, as `make cluster` has it")
    with reserved_ports(1) as (port,):
        command = [
            *(program, "--blobHost", HOST, "--blobPort", str(port)),
            *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
        ]
        with running(command, port, folder, os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}):
            yield port


def client_options(port):
    """What adlfs needs to reach this port and nothing else."""
    return {
        "connection_string": f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};"
        f"AccountKey={KEY};BlobEndpoint=http://{HOST}:{port}/{ACCOUNT};",
        "read_timeout": 300,
    }
