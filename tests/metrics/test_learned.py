import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from revise_vqatd.metrics.summary import evaluate


class Judge(BaseHTTPRequestHandler):
    """An OpenAI-compatible endpoint whose mark is the text of the explanation."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        self.server.requests.append((self.headers["Authorization"], prompt))
        mark = prompt.partition("Model's explanation: ")[2].partition("\n")[0]
        self.send_response(200 if request["model"] == "judge" else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": mark or "1. Read closely."}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_g_eval_averages_the_marks_and_asks_once_a_row(rows, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
    monkeypatch.setenv("REVISE_VQATD_JUDGE_KEY", "key")
    marks = ["9", "", "**Score:** 8/10", "1. First I read it"]
    rows = [{**row, "explanation": mark} for row, mark in zip(rows, marks, strict=True)]
    scores = evaluate(rows, metrics=["g_eval"], judge_url=server.url, judge_model="judge")
    assert (scores["filtered"]["g_eval"], scores["unfiltered"]["g_eval"]) == (8.5, 6)
    assert scores["notes"] == ["G-Eval leaves out rows that the judge gave no mark from 1 to 10: 1"]
    assert [key for key, _ in server.requests] == ["Bearer key"] * 4
    assert all("1. Read closely." in prompt and "Right answer: " in prompt for _, prompt in server.requests[1:])


def test_a_judge_that_refuses_costs_only_g_eval(rows, server, no_java):
    scores = evaluate(rows, judge_url=server.url, judge_model="unknown")
    assert scores["unfiltered"]["g_eval"] is None
    assert scores["unfiltered"]["bleu1"] > 0
    assert "G-Eval needs unknown to answer" in scores["notes"][-1]


def test_g_eval_has_no_default_endpoint(rows):
    assert evaluate(rows, metrics=["g_eval"])["notes"][0].startswith("G-Eval needs --judge-url and --judge-model")


def test_bertscore_ranks_a_copy_a_paraphrase_an_unrelated_text_and_nothing():
    from revise_vqatd.metrics.bertscore import bertscore
    from revise_vqatd.metrics.corpus import Pair

    texts = ["a man swings a bat", "the guy is swinging his bat", "taxes rose in March", ""]
    pairs = [Pair(text, ("it is snowing", "a man swings a bat")) for text in texts]
    same, close, far, empty = bertscore(pairs, "sentence-transformers/all-MiniLM-L6-v2", 5)
    assert same == pytest.approx(1, abs=1e-5)
    assert same > close > far > empty == 0


@pytest.mark.parametrize(("layer", "need"), [(None, "needs --bertscore-layer"), (1, "needs the model")])
def test_bertscore_says_what_it_needs(rows, no_java, tmp_path, layer, need):
    scores = evaluate(rows, bertscore_model=str(tmp_path), bertscore_layer=layer)
    assert scores["unfiltered"]["bertscore"] is None
    assert need in scores["notes"][-1]
