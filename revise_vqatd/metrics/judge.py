"""G-Eval as in Appendix D of ReVisE: a language model writes its own evaluation steps, then marks from 1 to 10."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from revise_vqatd.metrics.corpus import Corpus, Pair
from revise_vqatd.metrics.options import Unavailable
from revise_vqatd.metrics.results import Row
from revise_vqatd.metrics.tally import Array

KEY_VARIABLE = "REVISE_VQATD_JUDGE_KEY"
_REQUESTS_AT_ONCE = 8
_TIMEOUT_SECONDS = 60
_TASK = (
    "You will be given a question about an image, the right answer, explanations written by people who saw the "
    "image, and a model's answer and explanation. Rate the model's explanation from 1 (worst) to 10 (best) by how "
    "well it justifies the right answer with evidence that agrees with the people's explanations."
)
_MARK = re.compile(
    r"\W*(?:(?:score|rating)\W*)?(\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*10)?[^\w\n]*(?:\n|$)", re.IGNORECASE
)


def context_of(row: Row) -> str:
    """What the judge is told about a row besides the explanations."""
    answers = "; ".join(dict.fromkeys(row.get("answers") or ()))
    facts = {"Question": row.get("question"), "Right answer": answers, "Model's answer": row.get("answer")}
    return "".join(f"{name}: {fact}\n" for name, fact in facts.items() if fact)


def g_eval(pairs: Corpus, url: str | None, model: str | None) -> Array:
    """Each row's mark: 1 for an empty explanation, NaN where the reply holds none."""
    if not url or not model:
        raise Unavailable("needs --judge-url and --judge-model, an OpenAI-compatible endpoint and one of its models")
    if not url.startswith(("http://", "https://")):
        raise Unavailable(f"needs a --judge-url that starts with http:// or https://, not {url}")
    import openai

    def ask(prompt: str) -> str:
        reply = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": prompt}], temperature=0
        )
        if not getattr(reply, "choices", None):
            raise Unavailable(f"needs an OpenAI-compatible endpoint, but {url} did not reply with a chat completion")
        return reply.choices[0].message.content or ""

    def mark(pair: Pair) -> float:
        if not pair.explanation.strip():
            return 1
        references = "".join(f"Person's explanation: {text}\n" for text in pair.references)
        sample = f"{pair.context}{references}Model's explanation: {pair.explanation}"
        found = _MARK.match(ask(f"{_TASK}\n\nEvaluation steps:\n{steps}\n\n{sample}\n\nReply with the number only."))
        return float(found[1]) if found and 1 <= float(found[1]) <= 10 else np.nan

    key = os.environ.get(KEY_VARIABLE) or "none"
    try:
        with (
            openai.OpenAI(base_url=url, api_key=key, timeout=_TIMEOUT_SECONDS) as client,
            ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool,
        ):
            steps = ask(f"{_TASK}\n\nWrite a short numbered list of the evaluation steps to follow.")
            return np.array(list(pool.map(mark, pairs)), dtype=np.float64)
    except (openai.OpenAIError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise Unavailable(
            f"needs {model} to answer at {url} (its key is read from {KEY_VARIABLE}): {reason}"
        ) from error
