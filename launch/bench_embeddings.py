"""Times an embedding model or a reranker beside sentence-transformers, which must be installed.

nebulajax bench-embeddings sentence-transformers/all-MiniLM-L6-v2 --prompts=texts.jsonl
"""

from typing import Any

from absl import flags

from launch import common, prompt_flags
from nebulajax import ConfigError
from nebulajax.engine.llm import InternalLLM
from nebulajax.tools.bench.prompts import read_prompts

_ENGINE_OPTIONS = common.define_engine_flags()
_PROMPT_FILE = prompt_flags.define_prompt_flags()
_REPEATS = flags.DEFINE_integer("repeats", 5, "runs of each, which take turns", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def main() -> None:
    options = {"dtype": "float32"} | _ENGINE_OPTIONS()
    if "model" not in options or not (file := _PROMPT_FILE()):
        raise ConfigError("Name a model, and --prompts.")
    texts: list[Any] = read_prompts(file)
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{file.path} must have only texts.")
    from nebulajax.tools.bench.embeddings import measure_embeddings  # The peer is optional.

    with InternalLLM(**options) as llm:
        facts = measure_embeddings(llm, options["model"], options["dtype"], texts, _REPEATS.value)
    if _JSON.value:
        return common.print_json({"kind": "measured", **facts})
    return common.print_table({"measured": facts})


if __name__ == "__main__":
    common.run(main)
