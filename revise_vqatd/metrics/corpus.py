"""Explanations beside their references, and the COCO tokenisation of both."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

from revise_vqatd.metrics import java

_PUNCTUATION = frozenset(PUNCTUATIONS)
_PTB_ARGUMENTS = ("edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase")
_END_OF_BLOCK = "x"
_PTB_SPELLINGS = str.maketrans(
    {"(": " -lrb- ", ")": " -rrb- ", "[": " -lsb- ", "]": " -rsb- ", "{": " -lcb- ", "}": " -rcb- ", "’": "'"}
    | dict.fromkeys('"“”\N{LEFT SINGLE QUOTATION MARK}—–…', " ")
)
_TOKEN = re.compile(
    r"""-[lr][rsc]b- | \bcan(?=not\b) | \w+(?=n't\b) | n't\b | '(?:s|m|d|re|ve|ll)\b
    | \b(?:[a-z]\.){2,} | \b(?:mrs?|ms|dr|st|mt|jr|etc|vs)\. | \d+(?:[.,:]\d+)+ | \w+(?:[-/.]\w+)* | \S""",
    re.VERBOSE,
)


class Pair(NamedTuple):
    """One row's explanation and what people wrote. Only a judge is told the `context`."""

    explanation: str
    references: tuple[str, ...]
    context: str = ""


Corpus = Sequence[Pair]
Tokeniser = Callable[[Sequence[str]], list[str]]


def stanford_tokens(texts: Sequence[str]) -> list[str]:
    """pycocoevalcap's tokens, from Stanford's PTB tokenizer."""
    lines = [" ".join(text.splitlines()) for text in texts]
    replies = java.map_lines(java.JARS / "tokenizer" / STANFORD_CORENLP_3_4_1_JAR, _PTB_ARGUMENTS, lines)
    return [_without_punctuation(reply.rstrip().split(" ")) for reply in replies]


def plain_tokens(texts: Sequence[str]) -> list[str]:
    """Nearly the same tokens, without Java."""
    return [_without_punctuation(_TOKEN.findall(text.lower().translate(_PTB_SPELLINGS))) for text in texts]


def tokenise(corpora: Sequence[Corpus], tokeniser: Tokeniser) -> list[Corpus]:
    """Every corpus in one call.

    Stanford's tokenizer looks at the next line to split a final "a." or "no.". So the texts go in pycocoevalcap's
    order, explanations apart from references, and each block ends with a word that acts as the end of a file.
    """
    texts: list[str] = []
    for corpus in corpora:
        texts += [*(pair.explanation for pair in corpus), _END_OF_BLOCK]
        texts += [*(reference for pair in corpus for reference in pair.references), _END_OF_BLOCK]
    tokens = iter(tokeniser(texts))
    return [_refill(corpus, tokens) for corpus in corpora]


def _refill(corpus: Corpus, tokens: Iterator[str]) -> Corpus:
    explanations = [next(tokens) for _ in corpus]
    next(tokens)
    references = [tuple(next(tokens) for _ in pair.references) for pair in corpus]
    next(tokens)
    return list(map(Pair, explanations, references, strict=True))


def _without_punctuation(tokens: list[str]) -> str:
    return " ".join(token for token in tokens if token not in _PUNCTUATION)
