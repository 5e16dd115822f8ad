"""A model in this process, without Ray."""

import gc
import os
import weakref
from collections import deque
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Self, overload

import numpy as np
from PIL import Image

from revise_vqatd import models
from revise_vqatd.data import embedded, storage
from revise_vqatd.data.pictures import compute_pixel_digest, prepare, read_image_bytes
from revise_vqatd.decoding.engine import RECENT_PICTURES, Engine
from revise_vqatd.errors import BatchError, RowError, TransientError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.records import DEFAULT_MODEL, Framing, Picture, Question, Result, Settings

type ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | dict[str, Any] | None
type Pairs = Iterable[tuple[ImageLike, str | Question]]
type Outcome = Result | RowError | TransientError

FINALIZER_TIMEOUT_SECONDS = 5
"""A finalizer can run on a thread that the engine is waiting for, so it must not wait indefinitely."""
READ_AHEAD_FACTOR = 3
"""Requests that `stream` keeps submitted, as a multiple of the engine's concurrency."""


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> Model:
    """Loads a hub name, folder or URI. `settings` are the fields of `Settings`, such as `max_steps` and `beams`."""
    requested = Settings.from_keywords(settings)
    reference = models.find(os.fspath(model))
    requested.check_effective(reference.complete(requested))
    return Model(reference, requested)


class Model:
    """Safe to call from many threads, whose questions then share batches."""

    def __init__(self, reference: ModelRef, settings: Settings) -> None:
        resolved = models.settle(reference, settings)
        self.reference, self.settings = reference, resolved
        self._engine = Engine(lambda: models.load_explainer(reference, resolved), RECENT_PICTURES)
        self._finalizer = weakref.finalize(self, _release_engine, self._engine, FINALIZER_TIMEOUT_SECONDS)
        self._finalizer.atexit = False  # The engine has its own exit handler.

    def explain(self, image: ImageLike, question: str, choices: Sequence[Any] = (), hint: str = "") -> Result:
        """Answers one question about a path, URI, file content, Pillow image or NumPy array."""
        [result] = self.stream([(image, Question(question, choices, hint))])  # type: ignore[arg-type]
        return result

    @overload
    def explain_batch(self, pairs: Pairs, *, return_exceptions: Literal[False] = False) -> list[Result]: ...
    @overload
    def explain_batch(self, pairs: Pairs, *, return_exceptions: bool) -> list[Outcome]: ...
    def explain_batch(self, pairs: Pairs, *, return_exceptions: bool = False) -> list[Any]:
        """Answers (image, question) pairs, in order. Each image is encoded once, wherever its questions stand.

        A bad pair stops no other. Its error takes its index in the list, which is returned if `return_exceptions` is
        set, and is otherwise the `results` of a BatchError.
        """
        requests = pairs if isinstance(pairs, Sequence) else list(_snapshot_images(pairs))
        first_indices: dict[Hashable, int] = {}
        groups = [first_indices.setdefault(_get_identity(image), index) for index, (image, _) in enumerate(requests)]
        order = sorted(range(len(requests)), key=groups.__getitem__)
        outcomes: list[Any] = [None] * len(requests)
        for index, outcome in zip(order, self._generate_outcomes(requests[index] for index in order), strict=True):
            if isinstance(outcome, TransientError) and not return_exceptions:
                raise outcome
            outcomes[index] = outcome
        failed = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, RowError)]
        if failed and not return_exceptions:
            error = outcomes[failed[0]]
            summary = f"at index {failed[0]}; {len(failed)} of {len(outcomes)} pairs failed; see this error's `results`"
            raise BatchError(f"{error} ({summary})", outcomes) from error
        return outcomes

    @overload
    def stream(self, pairs: Pairs, *, return_exceptions: Literal[False] = False) -> Iterator[Result]: ...
    @overload
    def stream(self, pairs: Pairs, *, return_exceptions: bool) -> Iterator[Outcome]: ...
    def stream(self, pairs: Pairs, *, return_exceptions: bool = False) -> Iterator[Any]:
        """Like `explain_batch`, in bounded memory. Only nearby questions share the work on their image.

        A bad pair's error is yielded if `return_exceptions` is set. Otherwise it is raised at that pair's index, and
        the iterator can be continued.
        """
        outcomes = self._generate_outcomes(pairs)
        return outcomes if return_exceptions else _RaisingIterator(outcomes)

    def close(self) -> None:
        """Ends the engine's thread and frees the weights, as dropping the last reference to this model also does."""
        if self._finalizer.detach():
            _release_engine(self._engine, timeout=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate_outcomes(self, pairs: Pairs) -> Generator[Outcome]:
        running: deque[Future[Result]] = deque()
        loader = _ImageLoader(self.reference.framing)
        try:
            for image, question in pairs:
                running.append(self._submit(loader, image, question))
                if len(running) > READ_AHEAD_FACTOR * self._engine.max_concurrency:
                    yield _wait_for_outcome(running.popleft())
            while running:
                yield _wait_for_outcome(running.popleft())
        finally:
            for future in running:
                future.cancel()

    def _submit(self, loader: _ImageLoader, image: ImageLike, question: str | Question) -> Future[Result]:
        try:
            parsed = question if isinstance(question, Question) else Question(question)
            [future] = self._engine.submit(loader.load(image), [parsed])
        except (RowError, TransientError) as error:
            future = Future()
            future.set_exception(error)
        return future


class _ImageLoader:
    """Decodes an image once for consecutive questions.

    It compares content and not identity, because a GIF's frames reuse one object, and a camera's one buffer or file.
    """

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._key: object = None
        self._picture: Picture | None = None

    def load(self, image: ImageLike) -> Picture | None:
        if image is None:
            return None
        source = embedded.content(image)
        if isinstance(source, Image.Image | np.ndarray):
            key: object = compute_pixel_digest(source)
        elif isinstance(source, str) and storage.is_remote(source):
            key = source
        else:
            key = source = read_image_bytes(source)
        if key != self._key:
            self._picture = prepare(read_image_bytes(source), self._framing)
            self._key = key
        return self._picture


class _RaisingIterator(Iterator[Result]):
    """Raises each error among `outcomes`. Unlike a generator, it can be continued afterwards."""

    def __init__(self, outcomes: Generator[Outcome]) -> None:
        self._outcomes = outcomes

    def __next__(self) -> Result:
        outcome = next(self._outcomes)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._outcomes.close()


def _wait_for_outcome(future: Future[Result]) -> Outcome:
    try:
        return future.result()
    except (RowError, TransientError) as error:
        return error


def _snapshot_images(pairs: Pairs) -> Iterator[tuple[ImageLike, str | Question]]:
    """Replaces each mutable image by its encoded bytes, before the iterable can change it."""
    encoded_by_digest: dict[bytes, bytes] = {}
    for image, question in pairs:
        source = embedded.content(image)
        if isinstance(source, bytearray | memoryview):
            image = bytes(source)
        elif isinstance(source, Image.Image | np.ndarray):
            with suppress(RowError):  # The image stays as it is, and fails again at its own index.
                digest = compute_pixel_digest(source)
                if digest not in encoded_by_digest:
                    encoded_by_digest[digest] = read_image_bytes(source)
                image = encoded_by_digest[digest]
        yield image, question


def _get_identity(image: ImageLike) -> Hashable:
    source = embedded.content(image)
    if isinstance(source, str | bytes | os.PathLike):
        return os.fspath(source)
    return id(source)


def _release_engine(engine: Engine, timeout: float | None) -> None:
    engine.close(timeout)
    gc.collect()  # A backbone and its batchers form reference cycles, and loading a model makes collections rare.
