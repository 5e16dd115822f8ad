"""The ReVisE paper's own rows of its Tables 1 to 7 (Ge et al., 2023), as printed, for BLIP-2 on the test splits."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["filtered", "base_wrong"]

_FULL = ("bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider", "spice", "bertscore", "g_eval")
_SHORT = ("bleu1", "bleu4", "meteor", "rouge_l", "cider", "spice")


@dataclass(frozen=True)
class Table:
    """One of the paper's tables, less the rows of other systems."""

    title: str
    scope: Scope
    """Which rows were scored. Tables 3 to 6 do not say, but they repeat figures of Table 2."""
    scores: dict[str, dict[str, dict[str, float]]]
    """By data set, then row label, then the key that `evaluate` gives the score."""


def _table(title: str, scope: Scope, keys: tuple[str, ...], **data_sets: dict[str, tuple[float, ...]]) -> Table:
    scores = {
        name: {label: dict(zip(keys, values, strict=True)) for label, values in rows.items()}
        for name, rows in data_sets.items()
    }
    return Table(title, scope, scores)


TABLES: dict[int, Table] = {
    1: _table(
        "Fine-tuned BLIP-2, on all of VQA-X and 5% of the others",
        "filtered",
        _FULL[:-1],
        vcr={"ReVisE": (28.9, 21.7, 17.6, 14.4, 15.5, 29.5, 40.2, 27.9, 82.2)},
        esnlive={"ReVisE": (38.3, 26.5, 19.0, 13.8, 19.7, 34.7, 126.7, 34.2, 81.5)},
        vqax={"ReVisE": (64.6, 50.0, 37.7, 28.2, 23.2, 51.8, 108.9, 22.6, 88.1)},
    ),
    2: _table(
        "ReVisE's improvement on rows that the model first got wrong",
        "base_wrong",
        _FULL,
        esnlive={
            "without ReVisE": (35.0, 22.7, 15.2, 10.3, 17.9, 29.9, 101.0, 30.6, 79.3, 6.21),
            "with ReVisE": (36.7, 23.7, 15.8, 10.8, 18.2, 31.1, 104.0, 31.4, 79.9, 6.64),
        },
        vqax={
            "without ReVisE": (51.1, 34.3, 22.6, 14.6, 15.8, 39.6, 51.7, 12.6, 83.28, 2.98),
            "with ReVisE": (54.8, 37.3, 25.0, 16.2, 17.6, 41.3, 62.6, 15.0, 83.52, 4.24),
        },
        aokvqa={
            "without ReVisE": (57.5, 39.9, 28.1, 19.0, 16.5, 44.4, 59.1, 15.3, 86.36, 4.46),
            "with ReVisE": (59.7, 41.5, 28.9, 19.7, 17.7, 44.6, 60.4, 16.8, 85.86, 4.82),
        },
        vcr={
            "without ReVisE": (26.7, 19.4, 15.6, 12.7, 13.1, 24.6, 19.6, 21.7, 79.25, 3.65),
            "with ReVisE": (27.2, 20.3, 16.4, 13.4, 14.1, 26.2, 28.7, 23.7, 79.35, 3.97),
        },
    ),
    3: _table(
        "Self-training on 32 rows",
        "base_wrong",
        _FULL,
        esnlive={
            "no self-training": (35.0, 22.7, 15.2, 10.3, 17.9, 29.9, 101.0, 30.6, 79.3, 6.21),
            "without ReVisE": (34.9, 22.7, 15.3, 10.4, 17.9, 29.8, 100.7, 30.5, 79.21, 6.49),
            "with ReVisE": (36.2, 23.5, 15.8, 10.9, 18.2, 30.5, 103.2, 30.7, 79.61, 6.75),
        },
        vqax={
            "no self-training": (51.1, 34.3, 22.6, 14.6, 15.8, 39.6, 51.7, 12.6, 83.28, 2.98),
            "without ReVisE": (51.2, 34.1, 22.4, 14.3, 15.9, 39.6, 50.6, 12.6, 83.0, 3.21),
            "with ReVisE": (53.5, 36.6, 24.8, 16.2, 16.9, 40.7, 58.9, 13.8, 83.65, 4.41),
        },
        aokvqa={
            "no self-training": (57.5, 39.9, 28.1, 19.0, 16.5, 44.4, 59.1, 15.3, 86.36, 4.46),
            "without ReVisE": (57.3, 40.2, 28.4, 19.2, 16.6, 44.8, 61.1, 15.7, 86.44, 4.44),
            "with ReVisE": (60.0, 41.1, 28.7, 19.6, 18.6, 45.1, 62.4, 18.1, 85.28, 4.71),
        },
        vcr={
            "no self-training": (26.7, 19.4, 15.6, 12.7, 13.1, 24.6, 19.6, 21.7, 79.25, 3.65),
            "without ReVisE": (26.9, 19.6, 15.7, 12.7, 13.3, 25.2, 21.1, 21.9, 79.35, 3.99),
            "with ReVisE": (27.1, 20.1, 16.2, 13.3, 13.7, 25.4, 21.6, 23.1, 79.55, 4.14),
        },
    ),
    4: _table(
        "Limiting the number of steps",
        "base_wrong",
        _SHORT,
        esnlive={"2 steps": (36.6, 10.6, 18.1, 31.0, 103.0, 31.0), "3 steps": (36.7, 10.8, 18.2, 31.1, 103.2, 31.4)},
        vqax={"2 steps": (54.6, 15.7, 17.5, 41.0, 59.6, 14.9), "3 steps": (54.8, 16.2, 17.6, 41.3, 60.6, 15.0)},
        vcr={"2 steps": (27.0, 13.4, 14.0, 26.0, 28.3, 23.6), "3 steps": (27.2, 13.4, 14.1, 26.2, 28.7, 23.7)},
    ),
    5: _table(
        "The number of rows in self-training",
        "base_wrong",
        _SHORT,
        esnlive={
            "8-shot": (35.5, 10.5, 17.9, 30.1, 101.5, 30.6),
            "16-shot": (35.7, 10.6, 18.0, 30.2, 101.8, 30.5),
            "32-shot": (36.2, 10.9, 18.2, 30.5, 103.2, 30.7),
        },
        vqax={
            "8-shot": (53.3, 15.8, 16.7, 40.6, 57.4, 13.2),
            "16-shot": (53.3, 15.7, 16.7, 40.3, 56.9, 13.6),
            "32-shot": (53.5, 16.2, 16.9, 40.7, 58.9, 13.8),
        },
        vcr={
            "8-shot": (26.9, 12.9, 13.3, 25.2, 20.7, 22.3),
            "16-shot": (27.1, 13.1, 13.5, 25.3, 21.4, 22.6),
            "32-shot": (27.1, 13.3, 13.7, 25.4, 21.6, 23.1),
        },
    ),
    6: _table(
        "Implicit and explicit language queries",
        "base_wrong",
        _SHORT,
        esnlive={"implicit": (35.0, 10.4, 17.9, 29.9, 100.8, 30.6), "explicit": (36.7, 10.8, 18.2, 31.1, 104.0, 31.4)},
        vqax={"implicit": (51.0, 14.8, 16.0, 39.9, 52.4, 12.5), "explicit": (54.8, 16.2, 17.6, 41.3, 62.6, 15.0)},
        vcr={"implicit": (24.1, 11.1, 12.0, 24.3, 18.7, 19.4), "explicit": (25.5, 11.6, 12.4, 24.5, 20.0, 19.8)},
    ),
    7: _table(
        "The share of e-SNLI-VE used for fine-tuning",
        "filtered",
        _SHORT,
        esnlive={
            "1%": (37.0, 13.4, 19.4, 33.9, 122.3, 33.5),
            "3%": (38.0, 13.6, 19.7, 34.5, 126.7, 34.0),
            "5%": (38.3, 13.8, 19.7, 34.7, 126.7, 34.2),
        },
    ),
}
