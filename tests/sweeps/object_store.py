"""A loopback server with the semantics of Google Cloud Storage, for gcsfs and TensorStore.

It has no directories, replaces an object atomically, and takes one write a second to each.
"""

import contextlib
import datetime
import http.server
import itertools
import json
import os
import sys
import threading
import time
import urllib.parse
from typing import NamedTuple
from unittest import mock

WORKDIR = "gs://bucket/sweep"
CLIENT = [sys.executable, "-c", f"import {__name__} as store; store.run_client()"]


class StoredObject(NamedTuple):
    content: bytes
    generation: int
    write_time: float


class ObjectStore(http.server.ThreadingHTTPServer):
    """`intercept(method, name)` precedes each write or delete, and may return an error status."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.objects, self.uploads, self.rate_limited_names = {}, {}, []
        self.lock, self.generations = threading.Lock(), itertools.count(1)
        self.intercept = lambda method, name: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self):
        """Directs both clients here, and disables their requests for credentials and metadata."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "GCE_METADATA_ROOT": self.url.removeprefix("http://"),
            "GCE_METADATA_HOST": self.url.removeprefix("http://"),
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
        }

    def put(self, name, content):
        self.objects[name] = StoredObject(content, next(self.generations), time.time())

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # The tests kill clients.
            super().handle_error(request, client_address)


@contextlib.contextmanager
def serve():
    with ObjectStore() as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


class RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle_request(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        parts = url.path.partition("/b/")[2].split("/")
        name = urllib.parse.unquote(parts[2]) if len(parts) > 2 else None
        with self.server.lock:
            if url.path.startswith("/upload"):
                response = self.upload(body)
            elif "rewriteTo" in parts:
                source = self.server.objects[name]
                status, resource = self.write(urllib.parse.unquote(parts[-1]), source.content)
                response = status, {"done": True, "resource": resource}
            elif name:
                response = self.access(name)
            else:
                response = 200, self.list_objects() if "o" in parts else {"name": parts[0]}
        self.respond(*response)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def respond(self, status, body, headers=()):
        if status >= 400:
            body = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in {"Content-Type": "application/json", **dict(headers)}.items():
            self.send_header(*header)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def describe(self, name):
        content, generation, write_time = self.server.objects[name]
        moment = datetime.datetime.fromtimestamp(write_time, datetime.UTC)
        updated = moment.strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "timeCreated": updated,
            "updated": updated,
        }

    def violates_precondition(self, name):
        generation = self.server.objects[name].generation if name in self.server.objects else 0
        return int(self.query.get("ifGenerationMatch", generation)) != generation

    def list_objects(self):
        prefix, items, prefixes = self.query.get("prefix", ""), [], set()
        start, end = self.query.get("startOffset", ""), self.query.get("endOffset", "\U0010ffff")
        for name in sorted(x for x in self.server.objects if x.startswith(prefix)):
            if not start <= name < end:
                continue
            if "delimiter" in self.query and "/" in name[len(prefix) :]:
                prefixes.add(name[: name.index("/", len(prefix)) + 1])
            else:
                items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def access(self, name):
        if not (stored := self.server.objects.get(name)):
            return 404, None
        if self.violates_precondition(name):
            return 412, None
        if self.command == "DELETE":
            if not (status := self.server.intercept("delete", name)):
                del self.server.objects[name]
            return status or 204, b""
        if self.query.get("ifGenerationNotMatch") == str(stored.generation):
            return 304, b""
        if self.query.get("alt") != "media":
            return 200, self.describe(name)
        headers = {"x-goog-generation": stored.generation, "x-goog-metageneration": 1}
        if "Range" not in self.headers:
            return 200, stored.content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        content = stored.content[int(first) : int(last) + 1 if last else None]
        last = int(first) + len(content) - 1
        headers["Content-Range"] = f"bytes {first}-{last}/{len(stored.content)}"
        return 206, content, headers

    def upload(self, body):
        if "upload_id" in self.query:  # The tests' objects fit in one request.
            return self.write(self.server.uploads[self.query["upload_id"]], body)
        if self.query["uploadType"] == "media":
            return self.write(self.query["name"], body)
        if self.query["uploadType"] == "resumable":
            upload_id = str(len(self.server.uploads))
            self.server.uploads[upload_id] = self.query.get("name") or json.loads(body)["name"]
            return 200, {}, {"Location": f"{self.server.url}/upload?upload_id={upload_id}"}
        boundary = self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
        metadata, content = (x.partition(b"\n\n")[2] for x in body.split(b"\n--" + boundary)[:2])
        return self.write(json.loads(metadata)["name"], content)

    def write(self, name, content):
        if self.violates_precondition(name):
            return 412, None
        if name in self.server.objects and time.time() - self.server.objects[name].write_time < 1:
            self.server.rate_limited_names.append(name)
            return 429, None
        if status := self.server.intercept("write", name):
            return status, None
        self.server.put(name, content)
        return 200, self.describe(name)


def run_client():
    """Runs `hybrid-jax` with short leases. Python code can reach no address but the stand-in."""
    store = urllib.parse.urlsplit(os.environ["STORAGE_EMULATOR_HOST"])

    def refuse_other_addresses(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            address = arguments[1] if event == "socket.connect" else arguments
            if tuple(address[:2]) != (store.hostname, store.port):
                print(f"Refused a connection to {address}.", flush=True)
                os._exit(3)

    sys.addaudithook(refuse_other_addresses)
    from orbax.checkpoint._src.path import gcs_utils

    from hybrid_jax import cli
    from hybrid_jax.sweep import claims

    claims.RENEWAL_SECONDS, claims.LEASE_SECONDS = 1.1, 8
    # Orbax would ask Google for the kind of the bucket, whatever the environment says.
    with mock.patch.object(gcs_utils, "_get_bucket_info", return_value=gcs_utils._BucketInfo()):
        cli.run()
