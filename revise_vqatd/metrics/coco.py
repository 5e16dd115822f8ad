"""pycocoevalcap's BLEU, METEOR, ROUGE-L, CIDEr and SPICE on tokenised pairs, kept row by row for the bootstrap."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pycocoevalcap.bleu import bleu_scorer
from pycocoevalcap.cider import cider_scorer
from pycocoevalcap.rouge.rouge import Rouge

from revise_vqatd.metrics import java
from revise_vqatd.metrics.corpus import Corpus, Pair
from revise_vqatd.metrics.options import Unavailable
from revise_vqatd.metrics.tally import Array

_METEOR_ARGUMENTS = ("-Xms1G", "-Xmx2G", "Meteor", "-", "-", "-stdio", "-l", "en", "-norm")
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
"""METEOR 1.5's English weights for exact, stem, synonym and paraphrase matches."""
_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def bleu_counts(pairs: Corpus) -> Array:
    """[rows, 10]: the length, the closest reference's length, then the 1- to 4-grams written, and those matched."""
    counts = np.empty((len(pairs), 10))
    for row, pair in enumerate(pairs):
        cooked = bleu_scorer.cook_test(pair.explanation, bleu_scorer.cook_refs(pair.references), eff="closest")
        counts[row] = [cooked["testlen"], cooked["reflen"], *cooked["guess"], *cooked["correct"]]
    return counts


def bleu(counts: Array, order: int, smooth: bool = True) -> Array:
    """BLEU from `bleu_counts`. pycocoevalcap's smoothing only keeps the ratios finite."""
    floor = 1e-15 if smooth else 0
    precisions = (counts[..., 6 : 6 + order] + floor) / (counts[..., 2 : 2 + order] + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (counts[..., 1] + 1e-9) / (counts[..., 0] + 1e-15)))
    return np.where(counts.any(axis=-1), 100 * brevity * precisions.prod(axis=-1) ** (1 / order), np.nan)


def meteor_counts(pairs: Corpus) -> Array:
    """[rows, 23] from the jar: 2 lengths, 2 function-word counts, 4 × 4 matches, the chunks and 2 match totals."""
    lines = [
        " ||| ".join(text.replace("|||", "") for text in ("SCORE", *pair.references, pair.explanation))
        for pair in pairs
    ]
    counts = np.loadtxt(java.map_lines(java.JARS / "meteor" / "meteor-1.5.jar", _METEOR_ARGUMENTS, lines), ndmin=2)
    whole = (counts[:, 21:23] == counts[:, :2]).all(axis=1) & (counts[:, 20] == 1)
    counts[whole, 20] = 0
    return counts


def meteor(counts: Array) -> Array:
    """METEOR from `meteor_counts`, as the jar totals a corpus."""
    matches = _STAGE_WEIGHTS @ counts[..., 4:20].reshape(*counts.shape[:-1], 4, 4)
    matched = _DELTA * matches[..., :2] + (1 - _DELTA) * matches[..., 2:]
    lengths = _DELTA * (counts[..., :2] - counts[..., 2:4]) + (1 - _DELTA) * counts[..., 2:4]
    precision, recall = np.moveaxis(matched / lengths, -1, 0)
    mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
    penalty = _GAMMA * (counts[..., 20] / counts[..., 21:23].mean(axis=-1)) ** _BETA
    return np.where(counts.any(axis=-1), np.nan_to_num(100 * mean * (1 - penalty)), np.nan)


def rouge_l(pairs: Corpus) -> Array:
    """Each row's ROUGE-L."""
    scorer = Rouge()
    return np.array([scorer.calc_score([pair.explanation], pair.references) for pair in pairs])


def cider(pairs: Corpus) -> Array:
    """Each row's CIDEr-D. Words weigh by their rarity among the rows, so it is NaN where all have one reference set."""
    if all(pair.references == pairs[0].references for pair in pairs) or not any(any(p.references) for p in pairs):
        return np.full(len(pairs), np.nan)
    scorer = cider_scorer.CiderScorer()
    scorer.crefs = _Cooked(pairs, lambda pair: cider_scorer.cook_refs(pair.references))
    scorer.ctest = _Cooked(pairs, lambda pair: cider_scorer.cook_test(pair.explanation))
    return scorer.compute_score()[1]


def spice(pairs: Corpus, corenlp: Path | None) -> Array:
    """Each row's SPICE. `corenlp` holds CoreNLP's two jars, unless they lie where pycocoevalcap would put them."""
    parser = [(corenlp or java.JARS / "spice" / "lib") / name for name in _CORENLP_JARS]
    if not all(jar.is_file() for jar in parser):
        raise Unavailable(f"needs --corenlp, a folder with {' and '.join(_CORENLP_JARS)} (Stanford CoreNLP 3.6.0)")
    rows = [{"image_id": n, "test": pair.explanation, "refs": pair.references} for n, pair in enumerate(pairs)]
    with tempfile.TemporaryDirectory() as folder:
        texts, scores = Path(folder, "texts.json"), Path(folder, "scores.json")
        texts.write_text(json.dumps(rows))
        arguments = ["-Xmx8G", "edu.anu.spice.SpiceScorer", str(texts), "-out", str(scores), "-subset", "-silent"]
        java.run([*parser, java.JARS / "spice" / "spice-1.0.jar"], arguments, seconds=5 * len(pairs))
        by_row = {row["image_id"]: row["scores"]["All"]["f"] for row in json.loads(scores.read_text())}
    return np.array([by_row[n] or 0 for n in range(len(pairs))], dtype=np.float64)


@dataclass(frozen=True)
class _Cooked:
    """The rows' n-grams, counted as they are read, so that a large corpus never holds them all."""

    pairs: Corpus
    cook: Callable[[Pair], object]

    def __len__(self) -> int:
        return len(self.pairs)

    def __iter__(self) -> Iterator[object]:
        return map(self.cook, self.pairs)
