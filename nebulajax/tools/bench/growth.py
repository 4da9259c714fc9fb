"""How time and memory grow when an input is ten times its usual size."""

import functools
import itertools
import json
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nebulajax.batch.answering import answer_entries
from nebulajax.batch.prompt_file import PromptFile
from nebulajax.engine.llm import InternalLLM
from nebulajax.params import MAX_STOPS, SamplingParams, StructuredOutputsParams

_REPEATS = 5

_fresh = itertools.count()  # So that no cache answers.


def _generate(llm: InternalLLM, prompt: str = "Hi", max_tokens: int = 1, **options: Any) -> None:
    params = SamplingParams(max_tokens=max_tokens, seed=0, ignore_eos=True, **options)
    llm.generate(prompt, params, use_tqdm=False)


def _prompt(llm: InternalLLM, tokens: int) -> None:
    _generate(llm, "a" * tokens, cache_salt=str(next(_fresh)))


def _schema(llm: InternalLLM, keys: int) -> None:
    names = [f"key {n} of {next(_fresh)}" for n in range(keys)]
    schema = {"properties": {name: {"type": "string"} for name in names}, "required": names[::2]}
    _generate(llm, structured_outputs=StructuredOutputsParams(json=schema | {"type": "object"}))


def _stops(llm: InternalLLM, count: int) -> None:
    _generate(llm, max_tokens=200, stop=[f"{chr(33 + n)} never said" for n in range(count)])


def _file(llm: InternalLLM, rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "prompts.jsonl")).open("w") as file:
            file.writelines(json.dumps({"prompt": f"{n}", "label": n}) + "\n" for n in range(rows))
        params = SamplingParams(max_tokens=1)
        answer_entries(llm, enumerate(PromptFile(path)), params, None, lambda *_: None)


_USUAL: dict[str, tuple[Callable[[InternalLLM, int], None], int]] = {
    "prompt tokens": (_prompt, 200),
    "schema keys": (_schema, 30),
    "stop strings": (_stops, MAX_STOPS // 10),
    "file rows": (_file, 300),
}


def _cost(work: Callable[[], None]) -> tuple[float, float, int]:
    """The median seconds, this process's mean of them, and the most that Python allocated in it."""
    seconds = []
    own_began_s = time.process_time()
    for _ in range(_REPEATS):
        began_s = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began_s)
    own_s = (time.process_time() - own_began_s) / _REPEATS
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(seconds), own_s, peak


def measure_growth(llm: InternalLLM) -> dict[str, dict[str, float]]:
    figures = {}
    for name, (work, size) in _USUAL.items():
        usual, large = (_cost(functools.partial(work, llm, each)) for each in (size, 10 * size))
        figures[name] = {
            "usual_size": size,
            "usual_s": usual[0],
            "time_ratio": large[0] / usual[0],
            "front_end_time_ratio": large[1] / usual[1],
            "front_end_memory_ratio": large[2] / usual[2],
        }
    return figures
