"""The SDK through the proxies of deploy/tls, on loopback."""

import os
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress

import pytest

from skerry import Client
from skerry.sdk.errors import UnreachableError
from tests.deploy.tools import DEPLOY, installed
from tests.service.jobs import ENDLESS, MODEL, TEXT
from tests.service.process import eventually

HOST = "127.0.0.1"


def caddy(folder, port, upstream):
    """A command, its variables, and the certificate to trust."""
    (folder / "Caddyfile").write_text(f"""{{
        admin off
        skip_install_trust
        auto_https disable_redirects
        default_bind {HOST}
    }}
    import {DEPLOY}/tls/Caddyfile""")
    variables = {"SITE": f"{HOST}:{port}", "UPSTREAM": upstream, "HOME": str(folder)}
    authority = folder / ".local/share/caddy/pki/authorities/local/root.crt"
    return [installed("caddy"), "run"], variables, authority


def nginx(folder, port, upstream):
    program = installed("nginx")
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    command = ["openssl", *request.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    site = (DEPLOY / "tls" / "nginx.conf").read_text().replace("/etc/skerry/tls", str(folder))
    site = site.replace(" 443 ", f" {HOST}:{port} ").replace("127.0.0.1:8470", upstream)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temps = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; pid pid; events {{}} http {{ access_log off; {temps}\n{site} }}"
    )
    return [program, "-e", "stderr", "-p", folder, "-c", "nginx.conf"], {}, folder / "cert.pem"


@contextmanager
def in_front(proxy, folder, service):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command, variables, authority = proxy(folder, port, service.url.removeprefix("http://"))
    with subprocess.Popen(command, cwd=folder, env=variables) as process:

        def ready():
            assert process.poll() is None
            with suppress(OSError), socket.create_connection((HOST, port)) as connection:
                context = ssl.create_default_context(cafile=authority)
                return context.wrap_socket(connection, server_hostname=HOST).close() is None

        try:
            eventually(ready)
            yield f"https://{HOST}:{port}", authority
        finally:
            process.terminate()


@pytest.mark.parametrize("proxy", [caddy, pytest.param(nginx, marks=pytest.mark.exhaustive)])
def test_uploads_and_live_events_pass_through(proxy, service, tmp_path, monkeypatch):
    corpus = tmp_path / "corpus.txt"
    corpus.write_bytes(TEXT * 500 + os.urandom(8).hex().encode())  # over nginx's usual 1 MB
    spec = {
        "model": {"config": MODEL},
        "data": {"train": str(corpus), "seq_len": 16},
        "train": {"steps": ENDLESS},
    }
    with in_front(proxy, tmp_path, service) as (url, authority):
        with (
            Client(url, service.token) as client,
            pytest.raises(UnreachableError, match="SSL_CERT"),
        ):
            client.cluster()
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        with Client(url, service.token) as client:
            job = client.submit(spec)
            try:
                assert "upload://" in service.api.get(f"/jobs/{job.id}").text
                events = job.events()
                next(event for event in events if event.type == "step")
            finally:
                job.cancel()
            *_, last = events
            assert last.state == "cancelled"
