"""VCR (Zellers et al., 2019), as `<split>.jsonl` beside `vcr1images/`.

Its sentences point at objects by number. Following ReVisE's Appendix B, each gets a coloured box in the picture
and is called "person1 in red region".
"""

import re
from typing import Any

from revise_vqatd.data.boxes import COLOURS
from revise_vqatd.data.datasets.layout import Context, Layout, select_choice
from revise_vqatd.data.locations import Location

Tokens = list[str | list[int]]

SPACE_TO_CLOSE = re.compile(r" (?=[.,?!;:%)]|n't\b|'(?:s|re|ve|ll|d|m|t)\b)|(?<=[($]) ")
SPLIT_APOSTROPHE = re.compile(r" ?' (?=(?:s|re|ve|ll|d|m|t)\b)")
OTHER_KEYS = (
    *("annot_id", "img_id", "metadata_fn", "movie", "interesting_scores", "match_fold", "match_index"),
    *("question", "question_orig", "question_number"),
    *("answer_label", "answer_orig", "answer_likelihood", "answer_match_iter", "answer_sources"),
    *("rationale_choices", "rationale_label", "rationale_orig", "rationale_match_iter", "rationale_sources"),
)


def convert(record: dict[str, Any], context: Context) -> dict[str, Any]:
    """Only the question and the choices decide what is boxed, or the picture would give the gold rationale away."""
    shown = [record["question"], *record["answer_choices"]]
    named = sorted({number for tokens in shown for token in tokens if isinstance(token, list) for number in token})
    colours = dict(zip(named, COLOURS, strict=False))
    question, *choices = (_sentence(tokens, record["objects"], colours) for tokens in shown)
    row = {
        "id": record["annot_id"],
        "image": str(Location(context.photo(record["img_fn"], "vcr1images"), boxes=tuple(colours))),
        "question": question,
        "choices": choices,
    }
    if "answer_label" in record:
        rationale = select_choice(record["rationale_choices"], record, "rationale_label")
        row["answers"] = [select_choice(choices, record, "answer_label")]
        row["explanations"] = [_sentence(rationale, record["objects"], colours)]
    return row | {"movie": record.get("movie")}


def _sentence(tokens: Tokens, objects: list[str], colours: dict[int, str]) -> str:
    def name(number: int) -> str:
        return f"{objects[number]}{number + 1}" + (f" in {colours[number]} region" if number in colours else "")

    words = (token if isinstance(token, str) else " and ".join(map(name, token)) for token in tokens)
    return SPACE_TO_CLOSE.sub("", SPLIT_APOSTROPHE.sub("'", " ".join(words)))


LAYOUT = Layout(
    "VCR", "{train,val,test}.jsonl", frozenset({"img_fn", "objects", "answer_choices"}), convert, OTHER_KEYS
)
