"""Finds the noun phrases whose existence an English question presupposes.

It parses by function words, with no tagger. `relevance` asks the model which nouns name physical objects.
Where the syntax is ambiguous it returns nothing, so that an unfamiliar wording is not penalized.
"""

import re
from collections.abc import Iterator

type NounPhrase = tuple[str, ...]


def _build_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


COPULAS = _build_word_set("is are was were")
SUPPORT_VERBS = _build_word_set("do does did has have had can could should would will might may must")
AUXILIARIES = COPULAS | SUPPORT_VERBS
WH_WORDS = _build_word_set("what which who whose where when why how")
DEMONSTRATIVES = _build_word_set("this that these those")
PERSONAL_PRONOUNS = _build_word_set("he she him his her")
CLASSIFIERS = _build_word_set("kind kinds type types sort sorts")
FUNCTION_WORDS = (
    AUXILIARIES
    | WH_WORDS
    | DEMONSTRATIVES
    | PERSONAL_PRONOUNS
    | _build_word_set(
        """
        a an the it its they them their you your we our i me my one ones some all both each every other another no not
        and or but as than so too very more less quite just still now here today well enough first
        about above across after against along among around at before behind below beneath beside between by down
        during for from in indoors outdoors inside into like near next of off on onto out outside over through to
        toward towards under underneath up with within without
        be been being look looks appear appears seem seems get gets go goes taken shown seen made worn held 's
        """
    )
)
EXISTENCE_CUES = _build_word_set(
    "there any anyone anybody anything if whether true many count number visible present contain contains see"
)
"""A question with one of these asks whether or how often something occurs, so "no" or "0" is a valid answer."""
GENERIC_NOUNS = _build_word_set(
    """
    image photo photograph picture pic shot snapshot screenshot scene frame view camera lens photographer viewer
    place spot venue city town country continent world landscape scenery horizon sun sunlight daylight flash
    thing object item vibe eye
    foreground background backdrop center centre middle left right top bottom corner edge side
    question answer option choice letter word list following
    """
)
"""Nouns that name no particular object: the image, its capture, setting and regions, and the parts of a prompt."""
MAX_PHRASES = 4
MAX_PHRASE_CHARACTERS = 40
"""These two bound the tokens that are scored for one question."""

_QUOTATION = re.compile(r'"[^"]*"|“[^”]*”')
_SENTENCE_END = re.compile(r"[.?!:;\n]")
_WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*|'s\b|,")
_VERB_OR_ADVERB = re.compile(r"\w{2,}ing|\w{3,}(?:ed|ly)")


def find_presupposed_phrases(question: str) -> list[NounPhrase]:
    """Returns `[("dog",)]` for "Is the dog asleep?", and nothing for "Is there a dog?" or "Is this at the beach?"."""
    text = _QUOTATION.sub(" , ", question).lower().replace("’", "'")
    sentences = [_WORD.findall(sentence) for sentence in _SENTENCE_END.split(text)]
    if any(EXISTENCE_CUES.intersection(words) for words in sentences):
        return []
    phrases = (phrase for words in sentences if words for phrase in _parse_sentence(words))
    short_phrases = (phrase for phrase in dict.fromkeys(phrases) if 0 < len("".join(phrase)) <= MAX_PHRASE_CHARACTERS)
    return [phrase for phrase in short_phrases if not _is_generic(phrase)][:MAX_PHRASES]


def _parse_sentence(words: list[str]) -> Iterator[NounPhrase]:
    """A yes-no or alternative question presupposes only its subject: the rest is what it asks."""
    is_yes_no = words[0] in AUXILIARIES and not WH_WORDS.intersection(words)
    subject_only = is_yes_no or "or" in words
    for index, word in enumerate(words):
        previous = words[index - 1] if index else ""
        if word in PERSONAL_PRONOUNS:
            yield ("person",)
        elif word in ("what", "which") or (word == "of" and previous in CLASSIFIERS and not is_yes_no):
            phrase, following = _read_phrase(words, index + 1)
            if following in AUXILIARIES and "or" not in words:
                yield phrase
        elif word == "the" or word in DEMONSTRATIVES:
            phrase, following = _read_phrase(words, index + 1)
            if _ends_with_predicate(previous, words[index + 1 + len(phrase) :], subject_only):
                # "Is this red?" has no noun, but "Is the dog running?" stopped before its predicate.
                phrase = phrase[:-1] if len(phrase) > 1 or word != "the" else phrase
            if not subject_only or previous in AUXILIARIES or following in AUXILIARIES:
                yield phrase


def _read_phrase(words: list[str], start: int) -> tuple[NounPhrase, str]:
    """Returns the content words from `start` on, and the word after them, which is empty at the sentence's end."""
    for end in range(start, len(words)):
        word = words[end]
        if word == "," or word in FUNCTION_WORDS or (end > start and _VERB_OR_ADVERB.fullmatch(word)):
            return tuple(words[start:end]), word
    return tuple(words[start:]), ""


def _ends_with_predicate(previous: str, rest: list[str], subject_only: bool) -> bool:
    """Whether a phrase's last word is its clause's predicate, as in "Is the sky clear?" and "Does the oven work?"."""
    following = rest[0] if rest else ""
    if previous in SUPPORT_VERBS:
        return following not in ("have", "be", "look", "appear", "seem", "get", "go", "'s")
    if not subject_only or previous not in COPULAS:
        return False
    # "Is this blurry at all?" has no other candidate. In "Is this laptop on?", the particle is the predicate.
    lacks_other_predicate = len(rest) > 1 and all(word in FUNCTION_WORDS or _is_generic((word,)) for word in rest)
    return lacks_other_predicate or following in ("", ",", "or", "and", "to", "for", "enough")


def _is_generic(phrase: NounPhrase) -> bool:
    return any(word.removesuffix("s") in GENERIC_NOUNS or word in GENERIC_NOUNS for word in phrase)
