"""A server on loopback that plays the Hub and S3, and fails when it is told to."""

import hashlib
import json
import re
import socket
import struct
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

RESET, CUT_SHORT = "reset", "cut short"


class Store(ThreadingHTTPServer):
    """The data set `own/set` and the bucket `shelf` both hold the `files`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.clear()

    def clear(self):
        self.commits, self.requests = {}, []
        self.fault = lambda number, path: None
        """A status, `RESET` or `CUT_SHORT` for that request, or None."""
        self.fault_headers, self.honours_ranges = {}, True

    def commit(self, files):
        self.head, self.files = _digest(repr(files).encode()), files
        self.commits[self.head] = files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        if self.headers["Expect"]:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        store.requests.append(path := unquote(url.path))
        self.fault = store.fault(len(store.requests) - 1, path)
        if self.fault == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif isinstance(self.fault, int):
            self.answer(self.fault, b"<Error><Code>Oops</Code></Error>", store.fault_headers)
        elif path.startswith("/shelf"):
            self.s3(path.removeprefix("/shelf").lstrip("/"), dict(parse_qsl(url.query)))
        else:
            self.hub(path, dict(parse_qsl(url.query)))

    do_HEAD = do_PUT = do_GET

    def hub(self, path, query):
        route = re.fullmatch(r"(?:/api)?/datasets/own/set(?:/(\w+)/(\w+)/?(.*))?", path)
        kind, revision, name = route.groups() if route else (None, "absent", None)
        commit = self.server.head if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif kind == "resolve":
            self.file(files.get(name))
        elif kind == "tree":
            deep = query.get("recursive", "").lower() == "true"
            own, folders = _listing(files, f"{name}/".lstrip("/"), deep)
            tree = [{"type": "directory", "path": each, "oid": "0"} for each in folders]
            for each in own:
                about = {"size": len(files[each]), "oid": _digest(files[each])}
                tree.append({"type": "file", "path": each, **about})
            self.answer(200, json.dumps(tree).encode())
        else:
            self.answer(200, json.dumps({"id": "own/set", "sha": commit}).encode())

    def s3(self, key, query):
        files = self.server.files
        if self.command == "PUT":
            files[key] = self.body
            return self.answer(200, b"")
        if key:
            return self.file(files.get(key))
        deep = "delimiter" not in query
        own, folders = _listing(files, query.get("prefix", ""), deep)
        found = [
            f"<Contents><Key>{name}</Key><Size>{len(files[name])}</Size>"
            f'<ETag>"{_digest(files[name])}"</ETag></Contents>'
            for name in own
        ]
        if not deep:
            found += [f"<CommonPrefixes><Prefix>{f}/</Prefix></CommonPrefixes>" for f in folders]
        return self.answer(200, f"<ListBucketResult>{''.join(found)}</ListBucketResult>".encode())

    def file(self, content):
        if content is None:
            return self.answer(404, b"")
        headers = {"ETag": f'"{_digest(content)}"'}
        if self.headers["Range"] and self.server.honours_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.answer(206, content[first : last + 1], headers)
        return self.answer(200, content, headers)

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.fault == CUT_SHORT else body)

    def log_message(self, *_):
        pass


def _listing(files, prefix, deep):
    names = sorted(name for name in files if name.startswith(prefix))
    folders = {name[: at.start()] for name in names for at in re.finditer("/", name)}

    def shown(name):
        return name.startswith(prefix) and (deep or "/" not in name[len(prefix) :])

    return list(filter(shown, names)), sorted(filter(shown, folders))


def _digest(content):
    return hashlib.sha1(content).hexdigest()
