"""Hub failures, with huggingface_hub talking to a local HTTP server through HF_ENDPOINT."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "a" * 40
CONFIG = b"{}"
CLIENT = """
from revise_vqatd.data import hub
try:
    print(hub.latest_revision("owner/model"))
except Exception as error:
    print(f"{type(error).__name__}: {error}")
"""
"""huggingface_hub reads HF_ENDPOINT on import, so each call has its own process."""


class HubHandler(BaseHTTPRequestHandler):
    """Serves one repository. The server's `api_failures` and `file_failures` are used up first."""

    def do_GET(self):
        is_api = self.path.startswith("/api/")
        failures = self.server.api_failures if is_api else self.server.file_failures
        if failures:
            self.send_failure(failures.pop(0))
        elif not is_api:
            self.send_body(200, CONFIG, {"X-Repo-Commit": COMMIT, "ETag": '"config"'})
        elif "/tree/" in self.path:
            self.send_body(
                200, json.dumps([{"type": "file", "path": "config.json", "size": 2, "oid": "config"}]).encode()
            )
        else:
            self.send_body(200, json.dumps({"id": "owner/model", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def send_failure(self, failure):
        if failure == "timeout":
            self.rfile.read()  # Until the client closes the connection.
        elif failure == "gated":
            self.send_body(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": "You are not on the list"})
        elif failure == "missing":
            self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})
        else:
            self.send_body(failure, b"", {"X-Error-Message": "Try again later"})

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch_revision(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DOWNLOAD_TIMEOUT": "2",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

        def fetch(api_failures=(), file_failures=()):
            server.api_failures, server.file_failures = list(api_failures), list(file_failures)
            return subprocess.check_output([sys.executable, "-c", CLIENT], env=environment, text=True).strip()

        yield fetch
        server.shutdown()


def test_a_timeout_a_429_and_a_503_are_retried(fetch_revision):
    assert fetch_revision(api_failures=["timeout", 429, 503], file_failures=[503]) == COMMIT


def test_a_lasting_outage_is_a_transient_error_with_its_cause(fetch_revision):
    message = fetch_revision(api_failures=[502] * 10)
    assert message.startswith("TransientError")
    assert "502" in message
    assert "Try again later" in message


def test_a_gated_model_says_that_access_is_needed(fetch_revision):
    message = fetch_revision(file_failures=["gated"] * 10)
    assert message.startswith("UserError: access is needed")
    assert "You are not on the list" in message


def test_a_missing_repository_is_not_retried(fetch_revision):
    message = fetch_revision(api_failures=["missing"])
    assert message.startswith("UserError: no model 'owner/model'")
    assert "Repository Not Found" in message
