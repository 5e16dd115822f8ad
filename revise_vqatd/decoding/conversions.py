"""A model's int8 tensors, kept on disk so that only its first load converts and calibrates them."""

import hashlib
from contextlib import suppress
from itertools import accumulate

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from revise_vqatd.data import hub
from revise_vqatd.decoding.products import has_vnni
from revise_vqatd.records import Weights

VERSION = 3
"""Raise it whenever the same weights would convert to other tensors."""
MOST_BYTES = 2 << 30
"""Of all conversions together. Those unused for longest make way."""


class Conversion:
    """`quantise` takes what it finds in `tensors`, and adds the rest. A cache that cannot be used costs only time."""

    def __init__(self, weights: Weights) -> None:
        files = sorted([*weights.base.glob("*.safetensors"), *filter(None, [weights.trained])])
        stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        key = repr((VERSION, torch.__version__, has_vnni(), weights.paper_prompt, stamps))
        self._file = hub.cache_folder() / "int8" / f"{hashlib.sha1(key.encode()).hexdigest()}.safetensors"
        self.tensors: dict[str, Tensor] = {}
        with suppress(OSError, SafetensorError):
            self.tensors = load_file(self._file)
            self._file.touch()
        self.found = len(self.tensors)

    def close(self) -> None:
        """Call it once the layers are calibrated."""
        if len(self.tensors) > self.found:
            with suppress(OSError, SafetensorError):
                self._store()
        self.tensors.clear()

    def _store(self) -> None:
        (folder := self._file.parent).mkdir(parents=True, exist_ok=True)
        save_file(self.tensors, self._file)  # It writes a draft, and renames it.
        files = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime)
        for file, total in zip(files, accumulate([file.stat().st_size for file in files]), strict=True):
            if total > MOST_BYTES and file != self._file:
                file.unlink()
