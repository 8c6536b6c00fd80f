"""The TLS settings, and the real HAProxy that applies them."""

import shlex
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx
import psutil
import pytest

from actors.errors import ModelLoadError
from benchmarks.harness.certificates import create_certificate
from benchmarks.harness.polling import wait_until
from benchmarks.harness.servers import Server
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.cli.config import ListenAddress
from serve_app.cli.serve import find_free_port
from serve_app.cli.shutdown import FLUSH_POLL_INTERVAL_S, wait_until_flushed
from serve_app.cli.tls import TlsSettings, start_tls_proxy
from tests.api.fake_server import USER_MESSAGES, parse_sse_events

TIMEOUT_S = 60


@pytest.fixture(autouse=True)
def certificates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("server", "client"):
        create_certificate(tmp_path, name)


def parse_flags(flags):
    return parse_config(build_parser("headrace serve", ""), shlex.split(flags))


@contextmanager
def run_proxy(**settings):
    """Yield the proxy's address, and the listening socket to which it forwards."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as backend:
        backend.settimeout(TIMEOUT_S)
        process = start_tls_proxy(TlsSettings(**settings), listener, backend.getsockname()[1])
        try:
            yield listener.getsockname(), backend
        finally:
            process.kill()
            process.wait()


def connect_client(address, client_name=None):
    context = ssl.create_default_context(cafile="server.crt")
    if client_name:
        context.load_cert_chain(f"{client_name}.crt", f"{client_name}.key")
    return context.wrap_socket(socket.create_connection(address, TIMEOUT_S), server_hostname="localhost")


def assert_forwards_bytes(address, backend, client_name=None):
    with connect_client(address, client_name) as client:
        client.sendall(b"request")
        connection, _ = backend.accept()
        connection.settimeout(TIMEOUT_S)
        with connection:
            assert connection.recv(99) == b"request"
            for chunk in (b"data: 1", b"data: 2"):  # each arrives before the next is sent
                connection.sendall(chunk)
                assert client.recv(99) == chunk
            client.close()
            assert connection.recv(99) == b""  # so that the server aborts the request


def test_proxy_streams_and_propagates_disconnect(tmp_path):
    (tmp_path / "both in one.pem").write_text(
        (tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text()
    )
    for settings in ({"ssl_certfile": "server.crt", "ssl_keyfile": "server.key"}, {"ssl_certfile": "both in one.pem"}):
        with run_proxy(**settings) as (address, backend):
            assert_forwards_bytes(address, backend)


def test_proxy_requires_trusted_client_certificate():
    settings = {"ssl_certfile": "server.crt", "ssl_keyfile": "server.key", "ssl_ca_certs": "client.crt"}
    with run_proxy(**settings, ssl_cert_reqs=2) as (address, backend):
        assert_forwards_bytes(address, backend, "client")
        for client_name in (None, "server"):
            with pytest.raises((ssl.SSLError, ConnectionResetError)), connect_client(address, client_name) as client:
                client.recv(1)


def test_serve_config_tls_options_do_not_reach_serve(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "http_options: {ssl_certfile: server.crt, ssl_keyfile: server.key}\n"
        "applications: [{import_path: 'serve_app:build_app', args: {models: [{model: m}]}}]"
    )
    config = parse_flags("c.yaml")
    assert config.tls.ssl_keyfile == "server.key"
    assert config.document["http_options"].keys() == {"host", "port"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile server.key", "need ssl_certfile"),
        ("--ssl-certfile missing.crt", "cannot read missing.crt"),
        ("--ssl-certfile server.crt", "not a PEM certificate and its private key"),
        ("--ssl-certfile server.crt --ssl-keyfile client.key", "not a PEM certificate and its private key"),
        ("--ssl-certfile server.crt --ssl-keyfile encrypted.key", "is encrypted"),
        ("--ssl-certfile server.crt --ssl-keyfile server.key --ssl-cert-reqs 2", "needs ssl_ca_certs"),
        ("--ssl-certfile server.crt --ssl-keyfile server.key --ssl-ca-certs client.key", "contains no PEM certificate"),
    ],
)
def test_tls_settings_error_names_cause(flags, message):
    subprocess.run(shlex.split("openssl pkey -in server.key -aes128 -passout pass:abcd -out encrypted.key"), check=True)
    with pytest.raises(ModelLoadError, match=message):
        parse_flags(f"m {flags}")


def test_drain_waits_for_slow_client_of_tls_proxy():
    with (
        run_proxy(ssl_certfile="server.crt", ssl_keyfile="server.key") as (address, backend),
        connect_client(address) as client,
        ThreadPoolExecutor() as executor,
    ):
        client.sendall(b"request")
        connection, _ = backend.accept()
        num_bytes = 0
        with connection:
            connection.recv(100)
            connection.settimeout(0.1)
            with suppress(TimeoutError):
                while True:
                    num_bytes += connection.send(bytes(2**16))
        tls_address = ListenAddress(port=address[1])
        config = replace(parse_flags(f"m --port {find_free_port()}"), tls_address=tls_address)
        flush = executor.submit(wait_until_flushed, config, time.monotonic() + TIMEOUT_S)
        with pytest.raises(TimeoutError):
            flush.result(2 * FLUSH_POLL_INTERVAL_S)
        with client.makefile("rb") as reader:
            assert len(reader.read(num_bytes)) == num_bytes
        flush.result(TIMEOUT_S)


@pytest.mark.slow
def test_serve_streams_over_tls_and_drains(smollm_directory, tmp_path):
    port = find_free_port()
    flags = f"--host 0.0.0.0 --port {port} --ssl-certfile server.crt --ssl-keyfile server.key --served-model-name a b"
    command = [sys.executable, "-m", "serve_app.cli", "serve", str(smollm_directory), *flags.split(), "--enforce-eager"]
    log_path = tmp_path / "server.log"
    with log_path.open("w") as log_file:
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, process_group=0)
    server = Server(f"https://localhost:{port}", process, log_path, start_time=0)
    try:
        wait_until(lambda: "Playground" in server.read_log() or server.has_exited(), 600, 0.5)
        assert f"{server.url}/v1" in server.read_log(), server.get_log_tail()
        context = ssl.create_default_context(cafile="server.crt")
        client = httpx.Client(base_url=server.url, verify=context, trust_env=False, timeout=TIMEOUT_S)
        body = {"model": "b", "messages": USER_MESSAGES, "max_tokens": 40, "ignore_eos": True, "stream": True}
        with pytest.raises(httpx.TransportError):
            client.get(f"http://localhost:{port}/health")
        descendants = server.list_processes()
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            process.terminate()
            response.read()
        assert parse_sse_events(response)[-1]["choices"][0]["finish_reason"] == "length"
        assert process.wait(TIMEOUT_S) == 0
        assert not [descendant for descendant in descendants if psutil.pid_exists(descendant.pid)]
    finally:
        server.stop()
