"""Answers prompts from the command line, or a whole file of them. Run it again to resume.

nebulajax generate HuggingFaceTB/SmolLM2-1.7B-Instruct --prompt="Why is the sky blue?"
nebulajax generate ./model-Q4_K_M.gguf --prompts=reviews.csv --output=labelled.csv \\
  --template="Is this review positive or negative? Answer in one word. {text}"
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags

from launch import common, prompt_flags, sampling_flags
from nebulajax import (
    ConfigError,
    RequestError,
    RequestOutput,
    SamplingParams,
    StructuredOutputsParams,
)
from nebulajax.batch import results
from nebulajax.batch.answering import Outcome, answer_entries
from nebulajax.batch.doubts import announce_settings
from nebulajax.batch.prompt_file import Entry, PromptFile
from nebulajax.batch.resuming import telling_how_to_resume
from nebulajax.batch.run_settings import RunSettings
from nebulajax.batch.table_output import TableOutput, is_a_table
from nebulajax.config import OVERRIDES, Config, decode_text, read_config
from nebulajax.engine.llm import InternalLLM
from nebulajax.models.loading.fingerprints import digest_of
from nebulajax.terminal.outputs import print_in_order
from nebulajax.text.progress import progress

_ENGINE_OPTIONS = common.define_engine_flags()
_PROMPT_FILE = prompt_flags.define_prompt_flags()
_PROMPTS = flags.DEFINE_multi_string("prompt", [], "a prompt; repeat the flag for more")
_OUTPUT = flags.DEFINE_string("output", None, "for the results: a .csv or .tsv, or else JSON Lines")
_SYSTEM = prompt_flags.define_system_flag()
_CHAT_VARIABLES = prompt_flags.define_chat_flags()
_SCHEMA = flags.DEFINE_string("json_schema", None, "a file with a schema for the answers to follow")
_CHOICES = flags.DEFINE_list("choices", None, "the only answers allowed, with commas between")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")
_SAMPLING: list[flags.FlagHolder[Any]] = [
    *sampling_flags.define_sampling_flags(max_tokens=128),
    flags.DEFINE_integer("n", 1, "samples for each prompt"),
    flags.DEFINE_integer("logprobs", None, "report log-probabilities, with this many alternatives"),
]

_MOST_USED = (
    "model prompt prompts output template system choices max_tokens temperature json_schema"
)


def _params() -> SamplingParams:
    given = {flag.name: flag.value for flag in _SAMPLING}
    if _SCHEMA.value:
        try:
            schema = json.loads(decode_text(Path(_SCHEMA.value).expanduser().read_bytes()))
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the schema in {_SCHEMA.value}: {error}.") from None
        given["structured_outputs"] = StructuredOutputsParams(json=schema)
    if _CHOICES.value is not None:
        if _SCHEMA.value:
            raise ConfigError("Pass --choices or --json_schema, and not both.")
        given["structured_outputs"] = StructuredOutputsParams(choice=_CHOICES.value)
        if given["temperature"] is None:  # Sampling would give some rows an unlikely label.
            given["temperature"] = 0
    return SamplingParams(**given)


def _chat_variables() -> dict[str, Any] | None:
    variables = _CHAT_VARIABLES()
    if variables is None and _SYSTEM.value:
        raise ConfigError("--system is for a chat, so it cannot go with --nochat.")
    return variables


def _report(stats: dict[str, Any], seconds: float, **more: Any) -> None:
    rate = stats["generated_tokens"] / seconds
    if _JSON.value:
        return common.print_json({**more, "tokens_per_s": rate, "stats": stats})
    accepted = f"{stats['accepted_tokens']} of {stats['proposed_tokens']} proposals accepted"
    return print(f"{rate:.1f} tokens/s, {accepted}", file=sys.stderr)


def _count_cut(answer: RequestOutput) -> int:
    return sum(output.finish_reason == "length" for output in answer.outputs)


def _tell_of_cut_answers(count: int) -> None:
    if count and not flags.FLAGS.ignore_eos:
        answers = "An answer was" if count == 1 else f"{count} answers were"
        limit = f"--max_tokens={flags.FLAGS.max_tokens}"
        print(f"{answers} cut off by {limit}, or by the end of the context.", file=sys.stderr)


def _answer_prompts(prompts: list[str]) -> None:
    params = _params()
    kwargs = _chat_variables()
    with InternalLLM(**_ENGINE_OPTIONS()) as llm:
        began = time.perf_counter()
        if kwargs is None:
            stream = llm.stream(prompts, params)
        else:
            opening = [{"role": "system", "content": _SYSTEM.value}] if _SYSTEM.value else []
            turns = [[*opening, {"role": "user", "content": text}] for text in prompts]
            stream = llm.stream_chat(turns, params, chat_template_kwargs=kwargs)
        if _JSON.value:
            answers = stream.wait(use_tqdm=True)
            cut = sum(map(_count_cut, answers))
        else:
            answers = []
            cut = asyncio.run(print_in_order(stream, prompts, params.n)).count("length")
        seconds = time.perf_counter() - began
        stats = llm.stats()
    _tell_of_cut_answers(cut)
    pairs = zip(prompts, answers, strict=False)
    _report(stats, seconds, results=[dataclasses.asdict(a) | {"prompt": p} for p, a in pairs])


def _settings(params: SamplingParams, kwargs: dict[str, Any] | None) -> str:
    """What goes into each result's key. It must stay as it is, for stored files to resume."""
    options = _ENGINE_OPTIONS()
    options = (read_config(options["config"]) if "config" in options else {}) | options
    given = {flag.name: flag.value for flag in _SAMPLING if flag.value != flag.default}
    deciding = ("revision", "generation_config", "quantization", "kv_cache_dtype", *OVERRIDES)
    given |= {name: options[name] for name in deciding if name in options}
    given |= {flag.name: flag.value for flag in (_SYSTEM, _CHOICES) if flag.value}
    schema = params.structured_outputs and params.structured_outputs.json
    return json.dumps([options.get("model"), given, schema, kwargs], sort_keys=True)


def _run_settings(
    config: Config, params: SamplingParams, kwargs: dict[str, Any] | None
) -> RunSettings:
    given = {flag.name: flag.value for flag in _SAMPLING if flag.value != flag.default}
    schema = params.structured_outputs and params.structured_outputs.json
    given["json_schema"] = None if schema is None else digest_of(schema)
    given["system"] = digest_of(_SYSTEM.value) if _SYSTEM.value else None
    chat = {"chat": kwargs is not None, "chat_template_kwargs": kwargs or None}
    return RunSettings(config, **given, **chat, choices=_CHOICES.value)


def _answer_file(prompts: PromptFile) -> None:
    params = _params()
    kwargs = _chat_variables()
    entries = prompts.count()
    settings = _settings(params, kwargs)
    path = common.output_path(_OUTPUT.value)
    table = TableOutput(path, prompts) if path and is_a_table(path) else None
    path = table.results_path if table else path
    announce_settings(prompts, are_confirmed=bool(flags.FLAGS["row_settings"].present))
    config, machine = common.resolve_flags(_ENGINE_OPTIONS())
    run = _run_settings(config, params, kwargs)
    cut = 0
    counts = {"rows": entries, "resumed": 0, "answered": 0, "failed": 0}
    kept = []
    with contextlib.ExitStack() as stack:
        file = sys.stdout.buffer
        done = None
        if path:
            file, done = stack.enter_context(results.resume(path, prompts, entries, settings, run))
            counts["resumed"] = int(done.sum())
        if counts["resumed"] == entries:
            if table and not table.is_written:
                table.write()
            print(f"{_OUTPUT.value} already has all {entries} results.", file=sys.stderr)
            return common.print_json(counts) if _JSON.value else None
        stack.enter_context(telling_how_to_resume(path, kept=counts["resumed"], total=entries))
        llm = stack.enter_context(InternalLLM.from_config(config, machine))
        if params.structured_outputs:
            llm.stream([0], params)  # A schema that cannot be used is no entry's fault.
        if table:
            table.set_aside()
        tokenizer = llm.engine.plan.target.tokenizer
        bar = stack.enter_context(progress("Generating", total=entries, initial=counts["resumed"]))

        def on_done(index: int, entry: Entry, outcome: Outcome) -> None:
            nonlocal cut
            length = 0
            if isinstance(outcome, str):
                bar.write(f"{prompts.path}, line {entry.line}: {outcome}", sys.stderr)
            else:
                cut += _count_cut(outcome)
                longest = max(len(output.token_ids) for output in outcome.outputs)
                length = len(outcome.prompt_token_ids) + longest
            counts["failed" if isinstance(outcome, str) else "answered"] += 1
            stored_run = run.to_record(filled_the_context=length >= llm.max_model_len)
            record = results.record_of(index, entry, settings, stored_run, outcome, tokenizer)
            if _JSON.value and not path:
                kept.append((index, json.loads(record)))
            else:
                results.append(file, record)
            bar.update()

        left = ((n, entry) for n, entry in enumerate(prompts) if done is None or not done[n])
        began = time.perf_counter()
        try:
            answer_entries(llm, left, params, kwargs, on_done, _SYSTEM.value)
        except OSError as error:
            raise results.cannot_write(path, error) from None
        seconds = time.perf_counter() - began
        stats = llm.stats()
        if table:
            table.write()
    _tell_of_cut_answers(cut)
    _report(stats, seconds, **counts, **({} if path else {"results": [r for _, r in sorted(kept)]}))
    if counts["failed"]:
        raise RequestError(
            f"{counts['failed']} of {entries} entries failed; the others are answered."
        )
    return None


def main() -> None:
    prompts = _PROMPTS.value
    file = _PROMPT_FILE()
    if file and not prompts:
        return _answer_file(file)
    if file or not prompts or not all(prompts):
        raise RequestError(
            'Name one source: pass --prompt="Why is the sky blue?" or --prompts=FILE.'
        )
    if _OUTPUT.value:
        raise ConfigError("--output is for a file of --prompts; redirect the output instead.")
    return _answer_prompts(prompts)


if __name__ == "__main__":
    common.run(main, most_used=_MOST_USED)
