"""Request parsing, stalled uploads and replica replacement, on one real server with a tiny model."""

import base64
import json
import selectors
import socket
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import requests

from revise_vqatd import models
from revise_vqatd.serving import config
from revise_vqatd.serving.local import serving
from tests.support.cluster import free_port
from tests.support.command import wait_until
from tests.support.files import encode, picture
from tests.support.server import Server

IMAGE = encode(picture(0))
BASE64 = base64.b64encode(IMAGE).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
IMAGE_PART = {"type": "image_url", "image_url": {"url": DATA_URL}}
TEXT_PART = {"type": "text", "text": "What?"}
USER_MESSAGE = {"role": "user", "content": "What?"}


def add_fault_injection(reference):
    """The same model, except that three questions cause a single error, a sticky error and a truncated result."""

    class FaultyReference(type(reference)):
        def explainer(self, settings):
            explainer, sticky_errors = super().explainer(settings), []
            explain = explainer.explain

            async def explain_or_raise(scene, question, *arguments):
                if question.text == "sticky error":
                    sticky_errors.append(question)
                if sticky_errors or question.text == "single error":
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")
                result = await explain(scene, question, *arguments)
                return replace(result, truncated=question.text == "truncated")

            explainer.explain = explain_or_raise
            return explainer

    return FaultyReference(**vars(reference))


@pytest.fixture(scope="module")
def server(smolvlm, ray):
    reference = add_fault_injection(models.find(str(smolvlm)))
    service = config.parse_service({"models": [{"model": str(smolvlm), "settings": {"max_steps": 1}}]})
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.delenv(config.KEY_VARIABLE, raising=False)
        patch.setattr(config, "offers", lambda service: [config.Offer("tiny", reference, service.models[0])])
        yield Server(stack.enter_context(serving(service, "127.0.0.1", free_port(), None, "cpu")).url)


def post_chat(server, messages=(USER_MESSAGE,), **fields):
    return requests.post(f"{server.url}/v1/chat/completions", json={"messages": messages, **fields}, timeout=120)


def assert_refused(response, cause):
    assert response.status_code == 400, response.text
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ("[1, 2.50, 3]", ["1", "2.50", "3"]),
        ("cat|dog", ["cat", "dog"]),
        ("['cat', 'dog']", ["cat", "dog"]),
        (["a|b", "[1]"], ["a|b", "[1]"]),
        ("", None),
        ("[]", None),
    ],
)
def test_form_choices_are_parsed_as_in_a_table(server, choices, expected):
    assert server.explain(None, "What?", choices=choices).json()["choices"] == expected


@pytest.mark.parametrize("choices", [[1, 2], "1|2", "[1, 2]"])
def test_chat_choices_are_parsed_as_in_a_table(server, choices):
    expected = server.explain(None, "What?", choices=["1", "2"]).json()
    result = post_chat(server, choices=choices).json()["result"]
    assert (result["answer"], result["confidence"]) == (expected["answer"], pytest.approx(expected["confidence"]))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([("file", ("a.png", IMAGE))], "file: unknown field"),
        ([("choices[]", (None, "cat"))], "choices[]: unknown field"),
        ([("image", ("a.png", IMAGE))] * 2, "image: expected one field"),
        ([("question", (None, "Why?"))], "question: expected one field"),
        ([("image", (None, ""))], "image: expected an uploaded file"),
        ([("choices", (None, "cat, dog"))], "choices"),
        ([("choices", (None, "cat")), ("choices", (None, ""))], "empty choice"),
        ([("choices", (None, r'["\ud83d", "b"]'))], "choice"),
        ([("hint", (None, "\ud83d".encode(errors="surrogatepass")))], "hint: not valid UTF-8"),
        ([("stream", (None, "maybe"))], "stream"),
    ],
)
def test_a_form_field_that_cannot_be_used_is_named(server, fields, cause):
    assert_refused(requests.post(f"{server.url}/v1/explain", {"question": "What?"}, files=fields), cause)


@pytest.mark.parametrize(
    ("route", "content_type", "body", "cause"),
    [
        ("explain", "application/json", '{"question": "What?"}', "Content-Type"),
        ("explain", "application/x-www-form-urlencoded", "question=%ED%A0%BD", "question: not valid UTF-8"),
        ("explain", "multipart/form-data; boundary=b", "--b\r\n", "closing boundary"),
        ("chat/completions", "application/x-www-form-urlencoded", '{"messages": []}', "Content-Type"),
        ("chat/completions", "application/json", '{"messages": [], "messages": []}', "messages: repeated key"),
    ],
)
def test_a_malformed_body_is_refused(server, route, content_type, body, cause):
    assert_refused(requests.post(f"{server.url}/v1/{route}", body, headers={"Content-Type": content_type}), cause)


def test_unescaped_utf8_in_a_urlencoded_form_is_preserved(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = requests.post(f"{server.url}/v1/explain", "question=Un café?".encode(), headers=headers)
    assert response.json()["question"] == "Un café?"


@pytest.mark.parametrize("route", ["POST /v1/explain", "POST /v1/chat/completions", "GET /v1/models", "GET /healthz"])
def test_query_parameters_are_refused(server, route):
    method, path = route.split()
    assert_refused(requests.request(method, f"{server.url}{path}?model=tiny"), "model: unknown query parameter")


@pytest.mark.parametrize(
    "messages",
    [
        [{**USER_MESSAGE, "images": [BASE64]}],
        [{"role": "user", "content": [TEXT_PART, {"type": "file", "file": {"file_data": DATA_URL}}]}],
        [{"role": "user", "content": [TEXT_PART, {"type": "image_url", "image_url": DATA_URL}]}],
        [USER_MESSAGE, {"role": "tool", "tool_call_id": "1", "content": [IMAGE_PART]}],
        [USER_MESSAGE, {"role": "tool", "tool_call_id": "1", "content": DATA_URL}],
        [{"role": "user", "content": [IMAGE_PART]}, {"role": "assistant", "content": None}, USER_MESSAGE],
    ],
)
def test_the_model_gets_the_image_from_any_message(server, messages):
    expected = server.explain(IMAGE, "What?").json()["steps"][0]["attention"]
    assert expected
    assert post_chat(server, messages).json()["result"]["steps"][0]["attention"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format: not supported"),
        ({"tools": [{"type": "function"}]}, "tools: not supported"),
        ({"n": 2}, "n: not supported"),
        ({"stop": ["."]}, "stop: not supported"),
        ({"logprobs": True}, "logprobs: not supported"),
        ({"images": [BASE64]}, "images: unknown field"),
        ({"choices": "cat, dog"}, "choices"),
        ({"messages": [{**USER_MESSAGE, "image": BASE64}]}, "messages.0.image: unknown field"),
        ({"messages": [{**USER_MESSAGE, "role": "human"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{**IMAGE_PART, **TEXT_PART}]}]}, "image_url: unknown field"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "1"}}]}]}, "file_id"),
        ({"messages": [{"role": "user", "content": [TEXT_PART, IMAGE_PART], "images": [BASE64]}]}, "too many images"),
        ({"messages": [{"role": "user", "content": "What\ud83d"}]}, "content: not valid UTF-8"),
        ({"messages": [{"role": "system", "content": "\ud83d"}, USER_MESSAGE]}, "content: not valid UTF-8"),
        ({"choices": ["a", "\ud83d"]}, "choices: not valid UTF-8"),
        ({"model": "\ud83d"}, "model: not valid UTF-8"),
        ({"\ud83d": 1}, "not valid UTF-8"),
    ],
)
def test_a_chat_field_that_cannot_be_used_is_named(server, fields, cause):
    assert_refused(post_chat(server, **fields), cause)


def test_a_chat_clients_history_and_defaults_are_accepted_and_reported(server):
    messages = [
        {"role": "system", "content": "Be helpful."},
        {"role": "user", "content": [TEXT_PART, IMAGE_PART]},
        {"role": "assistant", "content": "A cat.", "refusal": None, "audio": None, "annotations": []},
        {"role": "user", "content": "Why? 😀"},
    ]
    reply = post_chat(server, messages, temperature=0.7, n=1, stop=None, tools=[], logprobs=False).json()
    assert reply["ignored"] == ["temperature", "messages.0", "messages.1.text", "messages.2"]
    assert reply["result"]["question"] == "Why? 😀"


@pytest.mark.parametrize(("question", "finish_reason"), [("truncated", "length"), ("What?", "stop")])
def test_a_truncated_reply_finishes_with_length(server, question, finish_reason):
    messages = [{"role": "user", "content": question}]
    assert server.explain(None, question).json()["truncated"] is (finish_reason == "length")
    assert post_chat(server, messages).json()["choices"][0]["finish_reason"] == finish_reason
    *_, last_chunk, _ = post_chat(server, messages, stream=True).text.strip().split("\n\n")
    assert json.loads(last_chunk.removeprefix("data: "))["choices"][0]["finish_reason"] == finish_reason


def test_stalled_uploads_block_no_other_request(server):
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{"
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for _ in range(260):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
            connection.sendall(head)
            selector.register(connection, selectors.EVENT_READ)
        request_slot_count = 64 + 32
        wait_until(lambda: len(selector.select(0)) >= 260 - request_slot_count, 60)
        assert b" 429 " in {key.fileobj.recv(13)[8:] for key, _ in selector.select(0)}
        assert requests.get(f"{server.url}/healthz", timeout=60).ok
        assert server.explain(IMAGE, "What?").ok


def test_a_replica_is_replaced_only_if_its_error_is_sticky(server):
    assert server.explain(None, "single error").status_code == 500
    assert server.explain(None, "What?").ok
    response = server.explain(None, "sticky error", stream=True)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
    wait_until(lambda: server.explain(None, "What?").ok)
