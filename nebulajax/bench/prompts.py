"""Prompts for a benchmark: read from a file, or made up."""

import json
import random
from pathlib import Path

from nebulajax.errors import ConfigError
from nebulajax.files import decode_text


def read_prompts(path: Path) -> list[str]:
    """JSON Lines with a `prompt` in each object, or else text with a prompt on each line."""
    try:
        text = decode_text(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read prompts from {path}: {error}.") from None
    # Not splitlines, which also cuts at characters that JSON allows within a string.
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise ConfigError(f"{path} has no prompts; put one on each line.")
    if path.suffix.lower() not in (".jsonl", ".json") and not lines[0][1].startswith("{"):
        return [line for _, line in lines]
    return [_prompt_in(line, f"{path}, line {number}") for number, line in lines]


def draw_prompts(prompts: list[str], count: int, seed: int) -> list[str]:
    """Shuffled, and repeated if there are too few."""
    import grain  # It takes a second to load, and loads JAX.

    dataset = grain.MapDataset.source(prompts).shuffle(seed=seed).repeat()
    return [str(dataset[index]) for index in range(count)]


def synthetic_prompts(count: int, tokens: int, seed: int) -> list[list[int]]:
    """Random ids, low enough for any vocabulary."""
    generator = random.Random(seed)
    return [generator.choices(range(32, 256), k=tokens) for _ in range(count)]


def _prompt_in(line: str, place: str) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise ConfigError(f"{place} is not JSON ({error}); write one object a line.") from None
    prompt = row.get("prompt") if isinstance(row, dict) else None
    if not isinstance(prompt, str) or not prompt:
        raise ConfigError(f'{place} has no prompt; write it as {{"prompt": "..."}}.')
    return prompt
