"""The three object stores behind one face, so that a test runs on each.

Each has a bucket named `bucket`, a `client` that goes straight to it, and a `proxy` for relume.
"""

import base64
import itertools
import json
import os
import re
import threading
from contextlib import contextmanager
from functools import partialmethod
from unittest import mock
from urllib.parse import unquote_plus

import fsspec

import azure_server
import gcs_server
import s3_server
from loopback_server import Proxy, ask


class _Service:
    def __init__(self, port, proxy):
        self.port, self.proxy = port, proxy
        self.client = self.connect(self.options(port) | {"use_listings_cache": False})

    def options(self, port=None):
        return self.server.client_options(port or self.proxy.port)

    def environment(self, options=None):
        """For a process that is to use the proxy."""
        return os.environ | {
            f"FSSPEC_{self.protocol.upper()}": json.dumps(options or self.options())
        }

    def name_in(self, request):
        """Give a text that ends with the name of the request's object."""
        return unquote_plus(request.path.partition("?")[0])

    def part_number(self, request):
        found = re.search(r"partNumber=(\d+)", request.path)
        return int(found[1]) if found else None

    def is_part(self, request):
        return self.part_number(request) is not None

    def is_join(self, request):
        """Say whether this request makes an object of its parts."""
        return request.method == "POST" and "uploadId" in request.path

    def is_write(self, request, name=""):
        return request.method == "PUT" and self.name_in(request).endswith(name)

    def is_commit(self, request):
        return self.is_write(request, "manifest.json")

    def is_read(self, request, name=".safetensors"):
        return request.method == "GET" and self.name_in(request).endswith(name)

    def range_of(self, request):
        text = request.headers.get("range") or request.headers["x-ms-range"]
        first, last = map(int, text.removeprefix("bytes=").split("-"))
        return range(first, last + 1)

    def names(self, url):
        return sorted(key.rpartition("/")[2] for key in self._keys(url))

    def entries(self, url):
        """The files, and the folders that hold any. SeaweedFS lists emptied folders for a while."""
        return sorted({key.partition("/")[0] for key in self._keys(url)})

    def _keys(self, url):
        prefix = url.partition("://")[2] + "/"
        self.client.invalidate_cache()
        paths = self.client.find(url)
        return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    def put_all(self, objects):
        for url, data in objects.items():
            self.client.pipe_file(url, data)


class S3(_Service):
    protocol, server = "s3", s3_server

    def connect(self, options):
        client = fsspec.filesystem("s3", **options)
        s3_server.make_bucket(client, "bucket")
        return client

    def short_pages(self, size):
        """Have relume ask for so many names in each page of a listing."""
        from relume._storage.s3 import S3Place

        call = S3Place.call

        def asking(place, method, **arguments):
            limit = {"MaxKeys": size} if method == "list_objects_v2" else {}
            return call(place, method, **arguments, **limit)

        return mock.patch.object(S3Place, "call", asking)

    def open_uploads(self):
        return len(
            self.client.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads", [])
        )

    def put_all(self, objects):
        self.client.pipe(objects, batch_size=8)


class Gcs(_Service):
    protocol, server = "gs", gcs_server

    def connect(self, options):
        from gcsfs.core import GCSFileSystem

        # The class that gcsfs exports asks a gRPC service, which the emulator lacks, before it
        # copies or removes. The processes that tests start use that class.
        fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
        return GCSFileSystem(**options)

    def short_pages(self, size):
        from relume._storage.gcs import GcsPlace

        get = GcsPlace._json
        return mock.patch.object(
            GcsPlace,
            "_json",
            lambda place, path, query: get(place, path, query | {"maxResults": size}),
        )

    def name_in(self, request):
        if "uploadType=multipart" in request.path:
            return json.loads(re.search(rb"{.*}", request.head)[0])["name"]
        found = re.search(r"[?&]name=([^&]*)", request.path)
        return unquote_plus(found[1]) if found else super().name_in(request)

    def part_number(self, request):
        found = re.search(r"uploadType=media.*\.part-\w+-(\d+)", request.path)
        return int(found[1]) if found else super().part_number(request)

    def is_join(self, request):
        return "/compose" in request.path or super().is_join(request)

    def is_write(self, request, name=""):
        return request.method in ("PUT", "POST") and self.name_in(request).endswith(name)

    def is_read(self, request, name=".safetensors"):
        return "alt=media" in request.path and super().is_read(request, name)

    def open_uploads(self):
        return ask(self.port, "GET", "/bucket?uploads")[1].count(b"<Upload>")


class Azure(_Service):
    protocol, server = "az", azure_server

    def connect(self, options):
        client = fsspec.filesystem("az", **options)
        client.mkdir("bucket")
        return client

    def short_pages(self, size):
        from azure.storage.blob.aio import ContainerClient

        short = partialmethod(ContainerClient.walk_blobs, results_per_page=size)
        return mock.patch.object(ContainerClient, "walk_blobs", short)

    def part_number(self, request):
        found = re.search(r"blockid=([^&]*)", request.path)
        return int(base64.b64decode(unquote_plus(found[1]))[-5:]) if found else None

    def is_join(self, request):
        return request.method == "PUT" and "comp=blocklist" in request.path

    def open_uploads(self):
        """Azure has none: it drops uncommitted blocks by itself."""
        return 0


SERVICES = {service.protocol: service for service in (S3, Gcs, Azure)}


@contextmanager
def serve(protocol, folder):
    kind = SERVICES[protocol]
    with kind.server.serve(folder) as port, Proxy(port) as proxy:
        try:
            yield kind(port, proxy)
        finally:
            proxy.shutdown()


def configure(protocol, options, rank=None):
    """Point this process's clients at a test server."""
    fsspec.config.conf[protocol] = options


def meeting(wanted, count):
    """Give a rule under which the first requests pass only if they are all in flight at once."""
    barrier, seen = threading.Barrier(count, timeout=60), itertools.count()

    def rule(request):
        if wanted(request) and next(seen) < count:
            barrier.wait()

    return rule, barrier


def failing(wanted, fault, times=1):
    """Give a rule that breaks the first requests of a kind."""
    seen = itertools.count()
    return lambda request: fault if wanted(request) and next(seen) < times else None


def outage_after(count):
    seen = itertools.count()
    return lambda request: "drop" if next(seen) >= count else None
