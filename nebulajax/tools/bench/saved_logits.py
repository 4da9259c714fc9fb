"""Reads the file that `llama-perplexity --kl-divergence-base` writes."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from nebulajax.errors import ConfigError


def read_saved(
    path: str, vocab_size: int
) -> tuple[Int[np.ndarray, "chunks size"], Iterator[Float[np.ndarray, "size/2-1 vocab"]]]:
    """The chunks of tokens, and the log-probabilities after the later tokens of each."""
    try:
        content = np.memmap(path, mode="r")
        if bytes(content[:8]) != b"_logits_":
            raise ValueError("llama-perplexity did not write it")
        size, vocab, count = content[8:20].view(np.int32).tolist()
        if vocab != vocab_size:
            raise ValueError(f"its model has {vocab} tokens, and this one {vocab_size}")
        end = 20 + 4 * count * size
        chunks = content[20:end].view(np.int32).reshape(count, size)
        row = [("scale", "f4", 1), ("least", "f4", 1), ("steps", "u2", vocab + vocab % 2)]
        rows = content[end:].view(row).reshape(count, size - 1 - size // 2)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot use {path}: {error}.") from None
    return chunks, (own["scale"] * own["steps"][:, :vocab] + own["least"] for own in rows)
