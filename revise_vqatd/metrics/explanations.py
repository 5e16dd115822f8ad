"""Scores several sets of explanations at once, so that Java and models start once and no row is scored twice."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from revise_vqatd.metrics import coco, scienceqa
from revise_vqatd.metrics.bertscore import bertscore
from revise_vqatd.metrics.corpus import Corpus, plain_tokens, stanford_tokens, tokenise
from revise_vqatd.metrics.judge import g_eval
from revise_vqatd.metrics.options import METRICS, TITLES, Options, Unavailable
from revise_vqatd.metrics.tally import Array, Tally


def score_explanations(corpora: Sequence[Corpus], options: Options) -> tuple[list[dict[str, Tally]], list[str]]:
    """Each corpus's tallies by score, and notes on whatever could not be computed."""
    scorer = _Scorer(corpora, options)
    tallies: list[dict[str, Tally]] = [{} for _ in corpora]
    metrics = options.explanation_metrics() if any(corpora) else ()
    lacking = {}
    with ThreadPoolExecutor(1) as beside:  # METEOR runs in Java, while Python does the rest.
        work: dict[str, Callable[[], Any]] = {metric: partial(scorer.compute, metric) for metric in metrics}
        if "meteor" in work and scorer.tokens:
            work["meteor"] = beside.submit(work.pop("meteor")).result
        for metric, compute in work.items():
            try:
                for scores, computed in zip(tallies, compute(), strict=True):
                    scores.update(zip(METRICS[metric], computed, strict=True))
            except Unavailable as reason:
                lacking[metric] = f"{TITLES[metric]} {reason}"
    return tallies, [*scorer.notes, *(lacking[metric] for metric in metrics if metric in lacking)]


class _Scorer:
    def __init__(self, corpora: Sequence[Corpus], options: Options) -> None:
        self.texts = corpora
        self.options = options
        self.notes: list[str] = []

    @cached_property
    def tokens(self) -> list[Corpus]:
        try:
            return tokenise(self.texts, stanford_tokens)
        except Unavailable as reason:
            self.notes.append(f"Scores may differ a little from pycocoevalcap's, whose tokenizer {reason}")
            return tokenise(self.texts, plain_tokens)

    def compute(self, metric: str) -> list[list[Tally]]:
        """For each corpus, a tally for each of the metric's scores."""
        options = self.options
        match metric, options.protocol:
            case "bleu", "scienceqa":
                return [list(map(Tally.mean, rows.T)) for rows in _by_row(scienceqa.sentence_bleu, self.texts)]
            case "bleu", _:
                formulas = [partial(coco.bleu, order=order) for order in range(1, 5)]
                return [[Tally(rows, f) for f in formulas] for rows in _by_row(coco.bleu_counts, self.tokens)]
            case "meteor", _:
                return [[Tally(rows, coco.meteor)] for rows in _by_row(coco.meteor_counts, self.tokens)]
            case "rouge_l", "scienceqa":
                values = _by_row(scienceqa.rouge_l, self.texts)
            case "rouge_l", _:
                values = _by_row(coco.rouge_l, self.tokens)
            case "cider", _:
                values = list(map(coco.cider, self.tokens))
                if any(np.isnan(rows).any() for rows in values):
                    self.notes.append("CIDEr needs at least two rows with different gold explanations")
            case "spice", _:
                values = _by_row(partial(coco.spice, corenlp=options.corenlp), self.tokens)
            case "bertscore", _:
                scorer = partial(bertscore, model=options.bertscore_model, layer=options.bertscore_layer)
                values = _by_row(scorer, self.texts)
            case _:
                values = _by_row(partial(g_eval, url=options.judge_url, model=options.judge_model), self.texts)
                if unmarked := max(np.isnan(rows).sum() for rows in values):
                    self.notes.append(f"G-Eval leaves out rows that the judge gave no mark from 1 to 10: {unmarked}")
                return [[Tally.mean(rows, scale=1)] for rows in values]
        return [[Tally.mean(rows)] for rows in values]


def _by_row(scorer: Callable[[Corpus], Array], corpora: Sequence[Corpus]) -> list[Array]:
    """Each corpus's rows of a scorer that judges every pair on its own."""
    distinct = list(dict.fromkeys(pair for corpus in corpora for pair in corpus))
    position = {pair: row for row, pair in enumerate(distinct)}
    scores = scorer(distinct)
    return [scores[[position[pair] for pair in corpus]] for corpus in corpora]
