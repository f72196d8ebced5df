"""gcp-storage-emulator on 127.0.0.1, behind a gateway that adds what it lacks.

The gateway follows Google's documentation for `ifGenerationMatch=0`, pages of 1,000 names, the
limit of 32 sources in a compose, the status 416, and the XML API's multipart uploads.
"""

import hashlib
import json
import re
import secrets
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from loopback_server import HOST, Relay, ask, reserved_ports, running

_PAGE = 1000
_PARTS_PER_PAGE = 2
"""The service may give fewer than were asked for."""
_LEAST_PART = 5 << 20
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


@contextmanager
def serve(folder):
    """Run both in a process of their own, with a bucket named `bucket`. Give the gateway's port."""
    with (
        reserved_ports(2) as ports,
        running([sys.executable, __file__, *map(str, ports)], ports[0], folder),
    ):
        yield ports[0]


def client_options(port):
    """What gcsfs needs to reach this port and nothing else."""
    return {
        "endpoint_url": f"http://{HOST}:{port}",
        "token": "anon",
        "project": "tests",
        "requests_timeout": 300,
    }


@dataclass
class _Upload:
    bucket: str
    key: str
    metadata: dict
    parts: dict = field(default_factory=dict)


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _elements(**fields):
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())


def _xml(root, content, status=200):
    return status, [], f'<{root} xmlns="{_NAMESPACE}">{content}</{root}>'.encode()


def _error(status, code):
    return _xml("Error", _elements(Code=code), status)


class _Gateway(Relay):
    """One request at a time reaches the emulator, so a precondition and its write are one step."""

    uploads: dict
    emulator: int
    lock = threading.Lock()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        answer = self.multipart if {"uploads", "uploadId"} & query.keys() else self.json_api
        with self.lock:
            status, headers, data = answer(url.path, query, body)
        self.reply(status, headers, len(data), data)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        """Nobody reads it."""

    def json_api(self, path, query, body):
        is_compose = path.endswith("/compose")
        if is_compose and len(json.loads(body)["sourceObjects"]) > 32:
            return _error(400, "TooManySources")
        if query.get("ifGenerationMatch") == "0":
            if is_compose:
                target = path.removesuffix("/compose")
            else:
                name = query.get("name") or json.loads(re.search(rb"{.*}", body)[0])["name"]
                target = f"{path.removeprefix('/upload')}/{quote(name, safe='')}"
            if ask(self.emulator, "GET", target)[0].status == 200:
                return _error(412, "PreconditionFailed")
        response, data = ask(self.emulator, self.command, self.path, body, self.headers)
        if response.status == 206 and not data:
            return _error(416, "InvalidRange")
        if self.command == "GET" and path.endswith("/o") and response.status == 200:
            size = int(query.get("maxResults", _PAGE))
            data = self.page_of(json.loads(data), query.get("pageToken", ""), size)
        return response.status, response.getheaders(), data

    def page_of(self, listing, after, size):
        items = {item["name"]: item for item in listing["items"]}
        names = sorted(name for name in [*items, *listing["prefixes"]] if name > after)
        page = {
            "items": [items[name] for name in names[:size] if name in items],
            "prefixes": [name for name in names[:size] if name not in items],
            "nextPageToken": names[size - 1] if len(names) > size else None,
        }
        return json.dumps({name: value for name, value in page.items() if value}).encode()

    def multipart(self, path, query, body):
        bucket, _, key = unquote(path[1:]).partition("/")
        if "uploads" in query:
            return self.begin(bucket, key) if key else self.list_uploads(query.get("prefix", ""))
        if (upload := self.uploads.get(query["uploadId"])) is None or upload.key != key:
            return _error(404, "NoSuchUpload")
        if self.command == "PUT":
            upload.parts[int(query["partNumber"])] = body
            return 200, [("ETag", _etag(body))], b""
        if self.command == "GET":
            return self.list_parts(upload, int(query.get("part-number-marker", 0)))
        if self.command == "POST" and (fault := self.complete(upload, body)):
            return _error(400, fault)
        del self.uploads[query["uploadId"]]
        return _xml("CompleteMultipartUploadResult", "") if body else (204, [], b"")

    def begin(self, bucket, key):
        start, name = "x-goog-meta-", secrets.token_urlsafe(16)
        metadata = {k.removeprefix(start): v for k, v in self.headers.items() if start in k}
        self.uploads[name] = _Upload(bucket, key, metadata)
        return _xml("InitiateMultipartUploadResult", _elements(UploadId=name))

    def list_uploads(self, prefix):
        uploads = "".join(
            f"<Upload>{_elements(Key=upload.key, UploadId=name)}</Upload>"
            for name, upload in self.uploads.items()
            if upload.key.startswith(prefix)
        )
        return _xml("ListMultipartUploadsResult", uploads)

    def list_parts(self, upload, after):
        numbers = sorted(number for number in upload.parts if number > after)
        page = {number: upload.parts[number] for number in numbers[:_PARTS_PER_PAGE]}
        text = "".join(
            f"<Part>{_elements(PartNumber=number, ETag=_etag(data), Size=len(data))}</Part>"
            for number, data in page.items()
        )
        if len(numbers) > len(page):
            text += _elements(IsTruncated="true", NextPartNumberMarker=max(page))
        return _xml("ListPartsResult", text)

    def complete(self, upload, body):
        """Make the object, or name the fault."""
        listed = ElementTree.fromstring(body)
        tags = {int(part.findtext("PartNumber")): part.findtext("ETag") for part in listed}
        parts = [upload.parts.get(number, b"") for number in tags]
        if list(tags) != sorted(tags) or list(map(_etag, parts)) != list(tags.values()):
            return "InvalidPart"
        if any(len(part) < _LEAST_PART for part in parts[:-1]):
            return "InvalidArgument"
        objects, name = f"/storage/v1/b/{upload.bucket}/o", quote(upload.key, safe="")
        ask(
            self.emulator, "POST", f"/upload{objects}?uploadType=media&name={name}", b"".join(parts)
        )
        about = json.dumps({"metadata": upload.metadata})
        ask(
            self.emulator, "PATCH", f"{objects}/{name}", about, {"Content-Type": "application/json"}
        )


def _main(port, emulator_port):
    from gcp_storage_emulator.server import create_server
    from gcp_storage_emulator.storage import Storage

    # Even in memory it encodes its whole catalogue at each write, for a restart that never comes.
    Storage._write_config_to_file = lambda self: None
    create_server(HOST, emulator_port, in_memory=True, default_bucket="bucket").start()
    _Gateway.uploads, _Gateway.emulator = {}, emulator_port
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((HOST, port), _Gateway).serve_forever()


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
