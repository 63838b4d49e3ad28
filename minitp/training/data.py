"""From text to batches. A step's batch follows from the seed and the step alone, so a resumed run needs no more."""

import functools
import itertools
import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..model.files import TOKENIZER, Files
from ..model.tokenizer import tokenizer_from

_PIECE = re.compile(r".{1,100000}[^\n]{0,100000}\n?", re.DOTALL)  # a tokenizer needs many times its input in memory
_VALIDATION_BATCHES = 4


class Codec:
    """Text to token ids and back. A model with 256 words and no tokenizer, like the built-in one, reads bytes."""

    def __init__(self, files: Files | None, vocab: int) -> None:
        self._vocab, self._tokenizer = vocab, None
        if files is not None and (vocab != 256 or files.optional(TOKENIZER) is not None):
            self._source, self._tokenizer = files.name, tokenizer_from(files)
            # Either may be switched on in the file, and would change the text in silence.
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def encode(self, text: str, is_prompt: bool = False) -> Tensor:
        """A prompt gets the tokens that the tokenizer puts round a text, such as Llama's start of text."""
        if self._tokenizer is None:
            return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())
        pieces = [text] if is_prompt else (match[0] for match in _PIECE.finditer(text))
        encoded = (self._tokenizer.encode(piece, add_special_tokens=is_prompt).ids for piece in pieces)
        ids = torch.from_numpy(np.fromiter(itertools.chain.from_iterable(encoded), np.uint32).astype(np.int64))
        if len(ids) and (largest := int(ids.max())) >= self._vocab:
            raise ValueError(
                f"the tokenizer of {self._source} gives the id {largest}, "
                f"but the model's vocabulary runs from 0 to {self._vocab - 1}."
            )
        return ids.int()

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace") if self._tokenizer is None else self._tokenizer.decode(ids)


def check_not_json(text: str, path: Path) -> None:
    """The model would learn the braces, the keys and the escapes, and not the text in them."""
    start = text[: 10**7].lstrip()
    with suppress(json.JSONDecodeError, RecursionError):
        is_named = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if is_named or (start.startswith("{") and json.JSONDecoder().raw_decode(start)):
            raise ValueError(
                f"{path} holds JSON or JSON lines, but --text takes plain text. Write the records' text into a .txt "
                "file. To train on the JSON itself, rename it to .txt."
            )


class Batches:
    """The text, cut into sequences. The last tenth is held out for validation, up to a few batches of it."""

    def __init__(self, ids: Tensor, batch: int, seq: int, seed: int) -> None:
        count = (len(ids) - 1) // seq
        if count < 2:
            raise ValueError(
                f"the text has {len(ids):,} tokens, but --seq {seq} needs {2 * seq + 1:,}: "
                "a sequence to train on, and one to validate with."
            )
        self._ids, self._batch, self._seq, self._seed = ids, batch, seq, seed
        self._trained = count - min(max(1, count // 10), _VALIDATION_BATCHES * batch)
        self._held_out = torch.arange(self._trained, count)

    def training(self, step: int) -> tuple[Tensor, Tensor]:
        """Tokens and labels of a step, counted from 1. Each epoch takes every sequence once, in a new order."""
        places = (divmod(drawn, self._trained) for drawn in range((step - 1) * self._batch, step * self._batch))
        return self._cut(torch.tensor([_order(self._seed, epoch, self._trained)[place] for epoch, place in places]))

    def validation(self) -> list[tuple[Tensor, Tensor]]:
        return [self._cut(sequences) for sequences in self._held_out.split(self._batch)]

    def _cut(self, sequences: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._ids[sequences[:, None] * self._seq + torch.arange(self._seq + 1)].long()  # [batch, seq + 1]
        return rows[:, :-1], rows[:, 1:]


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # numpy promises never to change this generator


def default_text() -> str:
    """Sums about splitting, with some grammar to learn quickly and some arithmetic to learn slowly.

    Stored runs resume only on the text that they began with, so this must stay as it is.
    """
    lines, things = [], ("rows", "columns", "heads", "tokens", "words", "hidden units")
    for size, each, thing in itertools.product(range(2, 9), range(2, 17), things):
        total = size * each
        rank = (each + len(thing)) % size
        lines += [
            f"Split {total} {thing} over {size} ranks, and each rank holds {each}.",
            f"Rank {rank} of {size} holds {thing} {rank * each} to {(rank + 1) * each - 1} of {total}.",
            f"To gather {total} {thing}, each of {size} ranks keeps {each} and receives {total - each}.",
            f"In a ring of {size}, rank {rank} sends its {each} {thing} to rank {(rank + 1) % size}.",
        ]
    return "".join(lines[index] + "\n" for index in _order(0, 0, len(lines)))
