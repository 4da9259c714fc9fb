"""Answers a batch file in OpenAI's form. Run it again to resume.

nebulajax run-batch HuggingFaceTB/SmolLM2-1.7B-Instruct -i requests.jsonl -o results.jsonl
"""

import sys
from pathlib import Path

from absl import flags

from launch import common
from nebulajax import ConfigError, RequestError
from nebulajax.batch import openai_files
from nebulajax.batch.resuming import telling_how_to_resume
from nebulajax.batch.run_settings import RunSettings
from nebulajax.engine.llm import InternalLLM
from nebulajax.server.app import create_app
from nebulajax.server.service import Service

_ENGINE_OPTIONS = common.define_engine_flags(common.ALL_OPTIONS)
_INPUT = flags.DEFINE_string("input_file", None, "JSON Lines of requests", short_name="i")
_OUTPUT = flags.DEFINE_string("output_file", None, "for the results", short_name="o")
_NAMES = flags.DEFINE_list("served_model_name", [], "the names that requests call the model by")


def main() -> None:
    if not (_INPUT.value and (path := common.output_path(_OUTPUT.value))):
        raise ConfigError("Name the files: -i requests.jsonl -o results.jsonl.")
    source = Path(_INPUT.value).expanduser()
    ids = openai_files.request_ids(source)
    config, machine = common.resolve_flags(_ENGINE_OPTIONS())
    run = RunSettings(config)
    with openai_files.resume(path, ids, run) as (file, left):
        if not left:
            return print(f"{path} already has all the results.", file=sys.stderr)
        with (
            telling_how_to_resume(path, kept=len(ids) - len(left), total=len(ids)),
            InternalLLM.from_config(config, machine) as llm,
        ):
            app = create_app(Service.for_one_client(llm, _NAMES.value or [llm.model]))
            failed = openai_files.answer(llm, app, source, left, file, run)
    if failed:
        raise RequestError(f"{failed} requests failed, and {path} says why; the rest are answered.")
    return None


if __name__ == "__main__":
    common.run(main, most_used="model input_file output_file served_model_name")
