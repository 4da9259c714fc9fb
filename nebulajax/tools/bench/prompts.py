"""Prompts for a benchmark: read from a file, or made up."""

import random

from nebulajax.batch.answering import warn_of_unused
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.errors import ConfigError
from nebulajax.tools.bench.load import Prompt


def read_prompts(file: PromptFile) -> list[Prompt]:
    """A bad entry is refused, since leaving it out would change the workload."""
    file.count()
    prompts: list[Prompt] = []
    for entry in file:
        if entry.error:
            raise ConfigError(f"{file.path}, line {entry.line} {entry.error}.")
        prompts.append(entry.messages or entry.prompt or "")
    warn_of_unused(file)
    return prompts


def draw_prompts(prompts: list[Prompt], count: int, seed: int) -> list[Prompt]:
    """Shuffled, and repeated if there are too few."""
    import grain  # It takes a second to load, and loads JAX.

    order = grain.MapDataset.range(len(prompts)).shuffle(seed=seed).repeat()
    return [prompts[order[index]] for index in range(count)]


def synthetic_prompts(count: int, tokens: int, seed: int) -> list[list[int]]:
    """Random ids, low enough for any vocabulary."""
    generator = random.Random(seed)
    return [generator.choices(range(32, 256), k=tokens) for _ in range(count)]
