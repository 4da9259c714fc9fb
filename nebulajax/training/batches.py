"""Stored answers as batches for training: packed end to end, and shuffled by Grain."""

import math
import random
from pathlib import Path
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Float, Int

from nebulajax.params import MAX_LOGPROBS
from nebulajax.training.answers import Answer, decode, scan

_OPEN_BATCHES = 16  # While packing.


class TrainingBatch(NamedTuple):
    token_ids: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    sequences: Int[np.ndarray, " tokens"]  # 0 for padding.
    is_taught: Bool[np.ndarray, " tokens"]  # The next token is of an answer.
    top_ids: Int[np.ndarray, "tokens top"]
    top_logprobs: Float[np.ndarray, "tokens top"]


class TrainingBatches:
    """A source for Grain. It holds only where each answer lies in the file."""

    def __init__(self, path: Path, tokens: int, seed: int) -> None:
        # In the order of their numbers, since they were stored as they happened to finish.
        places = sorted(
            (answer.number, len(answer.prompt) + len(answer.tokens) - 1, start, end)
            for answer, start, end in scan(path)
        )
        random.Random(seed).shuffle(places)
        self._path = path
        self._tokens = max(tokens, *(place[1] for place in places))
        self._packed: list[list[tuple[int, int]]] = []
        room: list[int] = []
        for _, length, start, end in places:
            recent = range(max(len(room) - _OPEN_BATCHES, 0), len(room))
            at = next((each for each in recent if room[each] >= length), len(room))
            if at == len(room):
                room.append(self._tokens)
                self._packed.append([])
            room[at] -= length
            self._packed[at].append((start, end))

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: int) -> TrainingBatch:
        answers = []
        with self._path.open("rb") as file:
            for start, end in self._packed[index]:
                file.seek(start)
                answers.append(decode(file.read(end - start)))
        return self.batch_of(answers)

    def batch_of(self, answers: list[Answer]) -> TrainingBatch:
        size = self._tokens
        top = (self._tokens, MAX_LOGPROBS)
        at = 0
        ids, positions, sequences = np.zeros((3, size), np.int32)
        batch = TrainingBatch(
            ids,
            positions,
            sequences,
            np.zeros(size, bool),
            np.zeros(top, np.int32),
            np.full(top, -np.inf, np.float32),
        )
        for sequence, answer in enumerate(answers, 1):
            fed = answer.prompt + answer.tokens[:-1]
            own = slice(at, at + len(fed))
            at = at + len(fed)
            taught = slice(at - len(answer.tokens), at)
            ids[own] = fed
            positions[own] = range(len(fed))
            sequences[own] = sequence
            batch.is_taught[taught] = True
            batch.top_ids[taught], batch.top_logprobs[taught] = answer.likeliest
        return batch


def feed(
    batches: TrainingBatches, epochs: float, seed: int
) -> tuple[grain.DatasetIterator[TrainingBatch], int]:
    """An iterator whose position can be saved, and the number of steps."""
    dataset = grain.MapDataset.source(batches).shuffle(seed=seed).repeat()
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return iter(dataset.to_iter_dataset(options)), math.ceil(epochs * len(batches))
