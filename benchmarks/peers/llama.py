"""One pass of SmolVLM on llama.cpp's server, in q8_0. A slot stays on one image, so that its prompt cache applies."""

import base64
import os
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import openai

from benchmarks.peers.one_pass import ANSWER_TOKENS, EXPLANATION_TOKENS
from revise_vqatd.records import Question
from revise_vqatd.revise.backbone import question_text
from revise_vqatd.revise.chat import BRIEF
from tests.support.cluster import free_port
from tests.support.command import wait_until

SLOTS = 4


@contextmanager
def llama_cpp(folder):
    """`folder` holds `lm-q8_0.gguf` and `mmproj-q8_0.gguf`. Gives a function from rows to answered rows."""
    port, files = free_port(), ["-m", folder / "lm-q8_0.gguf", "--mmproj", folder / "mmproj-q8_0.gguf"]
    words = ["llama-server", *files, "-fa", "on", "-np", SLOTS, "-c", 4096, "--host", "127.0.0.1", "--port", port]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)

    plain = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}

    def ready():
        with suppress(openai.OpenAIError):
            return client.models.list()

    with subprocess.Popen([*map(str, words)], env=plain, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as server:
        try:
            wait_until(ready)
            yield partial(_answer_all, client)
        finally:
            server.terminate()


def _answer_all(client, rows):
    by_image = defaultdict(list)
    for row in rows:
        by_image[row["image"]].append(row)

    def work(slot):
        return [_answer(client, row, slot) for group in list(by_image.values())[slot::SLOTS] for row in group]

    with ThreadPoolExecutor(SLOTS) as pool:
        return [row for done in pool.map(work, range(SLOTS)) for row in done]


def _answer(client, row, slot):
    url = f"data:image/jpeg;base64,{base64.b64encode(Path(row['image']).read_bytes()).decode()}"
    text = BRIEF.format(question_text(Question.from_row(row)))
    asked = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }

    def say(messages, limit):
        options = {"max_tokens": limit, "temperature": 0, "extra_body": {"id_slot": slot}}
        return client.chat.completions.create(model="", messages=messages, **options).choices[0].message.content.strip()

    answer = say([asked], ANSWER_TOKENS).rstrip(".")
    begun = f"{answer}, because"
    explanation = say([asked, {"role": "assistant", "content": begun}], EXPLANATION_TOKENS).removeprefix(begun)
    return row | {"answer": answer, "explanation": explanation.strip()}
