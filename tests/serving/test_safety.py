import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from revise_vqatd.serving.guard import Guard
from tests.support.command import run


def test_another_address_is_refused_without_a_key(smolvlm, monkeypatch):
    monkeypatch.delenv("REVISE_VQATD_API_KEY", raising=False)
    done = run("serve", "--model", smolvlm, "--host", "0.0.0.0", check=False, timeout=60)
    assert (done.returncode, "needs an API key" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("client", "headers", "status"),
    [
        ("127.0.0.1", {"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ("::1", {"Host": "[::1]:8000"}, 200),
        ("203.0.113.7", {"Host": "localhost:8000"}, 403),
        ("127.0.0.1", {"Host": "rebound.example:8000"}, 403),
        ("127.0.0.1", {"Host": "localhost:8000", "Origin": "https://other.example"}, 403),
    ],
)
def test_without_a_key_only_this_machines_own_pages_and_programs_may_ask(client, headers, status):
    caller = TestClient(Guard(PlainTextResponse("answered"), key=None), client=(client, 1))
    assert caller.post("/v1/explain", headers=headers).status_code == status
