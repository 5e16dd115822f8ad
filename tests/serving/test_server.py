"""One real server, with both kinds of model and a key."""

import base64
import http.server
import ipaddress
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

import revise_vqatd
from tests.support.command import family, is_alive, wait_until
from tests.support.files import COLOURS, encode, picture
from tests.support.server import serving
from tests.support.swatches import QUESTION, explanation, swatch

KEY, PHOTO, RED = "a-test-key", encode(picture(0)), encode(swatch(0))
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def photo_host():
    class Photos(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(RED)

    with http.server.HTTPServer(("127.0.0.1", 0), Photos) as host:
        host.asked = []
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def server(smolvlm, vqatd, photo_host):
    words = ["--model", f"tiny={smolvlm}", "--model", vqatd, "--max-queued", 4, "--solver-steps", 3]
    with serving(*words, "--allow-host", f"127.0.0.1:{photo_host.server_port}", key=KEY) as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def message(url, question=QUESTION):
    url = url if isinstance(url, str) else f"data:image/png;base64,{base64.b64encode(url).decode()}"
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": question}, {"type": "image_url", "image_url": {"url": url}}],
        }
    ]


def test_requests_that_share_a_batch_get_what_the_python_api_gives_and_a_bad_one_fails_alone(server, smolvlm):
    asked = [(encode(picture(n // 2)), f"What is {n}?", COLOURS if n % 2 else []) for n in range(8)]
    asked.insert(4, (PHOTO[:100], "What?", []))
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda own: server.explain(own[0], own[1], choices=own[2]), asked))
    broken, _ = replies.pop(4), asked.pop(4)
    assert (broken.status_code, broken.json()["error"]["message"][:12]) == (400, "broken image")
    with revise_vqatd.load(smolvlm) as model:
        for reply, own in zip(replies, asked, strict=True):
            expected = json.loads(json.dumps(model.explain(*own).as_row()))
            for step in expected["steps"]:
                step["attention"] = pytest.approx(step["attention"], abs=1e-6)
            assert {key: reply.json()[key] for key in expected} == expected


def test_steps_stream_before_the_result(server):
    reply = server.explain(RED, QUESTION, model="vqatd", stream=True, choices=json.dumps(COLOURS))
    *steps, result = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith(b"data: {"))
    assert [event["step"] for event in steps] == result["result"]["steps"]
    assert result["result"]["explanation"] == explanation("red")


def test_the_openai_client_works_unchanged(client):
    assert [model.id for model in client.models.list()] == ["tiny", "swatches"]
    reply = client.chat.completions.create(model="swatches", messages=message(RED), temperature=0.2)
    assert reply.choices[0].message.content == f"red. {explanation('red')}"
    with client.chat.completions.stream(model="swatches", messages=message(RED)) as stream:
        whole = stream.get_final_completion().choices[0].message
    assert (whole.role, whole.content) == ("assistant", reply.choices[0].message.content)
    assert whole.reasoning_content.startswith("The image shows a square.\n")
    with pytest.raises(openai.NotFoundError, match="tiny, swatches"):
        client.chat.completions.create(model="gpt", messages=message(RED))
    with pytest.raises(openai.BadRequestError, match="not an image"):
        client.chat.completions.create(model="tiny", messages=message(b"words"), stream=True)


def test_only_an_allowed_host_is_fetched_from_and_no_path_is_opened(client, photo_host, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    allowed = f"http://127.0.0.1:{photo_host.server_port}"
    for url in (
        f"{tmp_path}/red.png",
        f"file://{tmp_path}/red.png",
        f"http://localhost:{photo_host.server_port}/a",
        f"{allowed}/moved",
    ):
        with pytest.raises(openai.BadRequestError, match="image not fetched"):
            client.chat.completions.create(model="swatches", messages=message(url))
    assert (
        client.chat.completions.create(model="swatches", messages=message(f"{allowed}/red")).result["answer"] == "red"
    )
    assert photo_host.asked == ["/moved", "/red"]


def test_bad_requests_are_told_why(server):
    chat, huge = f"{server.url}/v1/chat/completions", bytes(33_000_000)
    json_headers = server.headers | {"Content-Type": "application/json"}
    for reply, status, cause in (
        (server.explain(PHOTO, "What?", headers={}), 401, "API key"),
        (server.explain(PHOTO, "What?", headers={"Authorization": "Bearer é"}), 401, "API key"),
        (requests.get(f"{server.url}/metrics"), 401, "API key"),
        (server.explain(PHOTO, " "), 400, "empty question"),
        (server.explain(PHOTO, "x" * 5000), 400, "question too long"),
        (server.explain(b"", "What?"), 400, "empty image"),
        (server.explain(huge, "What?"), 413, "32,000,000"),
        (requests.post(chat, iter([huge]), headers=json_headers), 413, "32,000,000"),
        (requests.post(chat, "{", headers=json_headers), 400, "JSON"),
        (requests.post(chat, json={"messages": 3}, headers=server.headers), 400, "messages"),
    ):
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text
    assert "//cdn" not in requests.get(f"{server.url}/docs").text
    assert "/v1/explain" in requests.get(f"{server.url}/openapi.json").json()["paths"]


def test_overload_gets_429_and_clients_that_hang_up_free_their_places(server):
    [replica] = family(server.process, "model-tiny")

    def ask(number):
        try:
            return server.explain(PHOTO, f"What is {number}?", timeout=4, stream=number % 2 or None)
        except requests.Timeout:
            return None

    replica.suspend()
    try:
        with ThreadPoolExecutor(48) as pool:
            replies = list(pool.map(ask, range(48)))
        wait_until(lambda: server.metric("questions_total", status=499) and not server.metric("questions_running"), 20)
    finally:
        replica.resume()
    refused = [reply for reply in replies if reply is not None]
    assert {(reply.status_code, reply.headers["Retry-After"]) for reply in refused} == {(429, "2")}
    assert server.metric("questions_total", status=499) <= replies.count(None)  # A refusal, too, can come late.
    assert server.explain(PHOTO, "What?").ok


def test_the_page_works_by_keyboard_and_keeps_markup_as_text(server, page, tmp_path):
    (tmp_path / f"{MARKUP}.png").write_bytes(RED)
    page.goto(server.url)
    page.set_input_files("#file", tmp_path / f"{MARKUP}.png")
    for text in (QUESTION, f"{MARKUP}\nred", KEY):
        page.keyboard.type(text)
        page.keyboard.press("Tab")
    page.wait_for_selector("option", state="attached")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.wait_for_selector("#answer").text_content() == "red"
    assert page.locator("#steps li").count() == 3
    assert page.locator("#steps .look img").evaluate("image => image.naturalWidth")
    assert "Attention" in page.inner_text("#legend")
    page.fill("#choices", MARKUP)
    page.press("#question", "Enter")
    assert page.wait_for_selector("#answer:has-text('img')").text_content() == MARKUP
    assert page.inner_text("#file-name") == f"{MARKUP}.png"
    assert all(url.startswith((server.url, "data:", "blob:")) for url in page.requests)


def test_it_listens_on_loopback_only_and_sigterm_ends_every_process(server):
    processes = [server.process, *family(server.process)]
    sockets = [own for process in processes if is_alive(process) for own in process.net_connections()]
    addresses = {ipaddress.ip_address(own.laddr.ip) for own in sockets}
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    assert not any(map(is_alive, processes))
    assert server.log().splitlines() == [f"Serving tiny, swatches at {server.url}"]
