"""Benchmarks the engine, on real or emulated devices, and any OpenAI-compatible servers.

nebulajax bench --config=tiny --compare=pooled,pooled:paper,plain --concurrency=4
"""

import collections
import contextlib
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from absl import flags

from launch import common, prompt_flags, scenario_flags
from nebulajax import ConfigError, SamplingParams
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.settling import settle_config
from nebulajax.sim.figures import summarize, window_of
from nebulajax.text.progress import progress
from nebulajax.tools.bench import prompts as prompt_sources
from nebulajax.tools.bench.emulation import EmulatedLLM
from nebulajax.tools.bench.load import EngineSubject, Subject, UrlSubject, run_load

_ALL_COMPILED: dict[str, Any] = {"compile_behind": False}  # Or compiling would be timed too.

_ENGINE_OPTIONS = common.define_engine_flags()
_WORKLOAD = scenario_flags.define_workload_flags(requests=None)
_TRACE_FILES = scenario_flags.define_trace_flags()
_COMPARE = flags.DEFINE_list("compare", [], "engines, each as mode[:policy][:option=value...]")
_URLS = flags.DEFINE_multi_string("url", [], "a server to drive; repeat the flag for more")
_API_KEY = flags.DEFINE_string("api_key", None, "for those servers; or NEBULAJAX_API_KEY")
_EMULATE = flags.DEFINE_bool("emulate", False, "workers only sleep for the profile's times")
_PROMPT_FILE = prompt_flags.define_prompt_flags()
_CONCURRENCY = flags.DEFINE_multi_integer(
    "concurrency", [], "most requests outstanding; repeatable", 1
)
_RATE = flags.DEFINE_float("rate", None, "Poisson arrivals a second", 1e-3)
_REPEATS = flags.DEFINE_integer("repeats", 3, "runs of each, which take turns", 1)
_TEMPERATURE = flags.DEFINE_float("temperature", 0, "0 is greedy")
_IGNORE_EOS = flags.DEFINE_bool("ignore_eos", True, "give every request max_tokens")
_WINDOW = flags.DEFINE_enum("window", None, ["whole", "authors"], "authors if emulated, or whole")
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _variant(name: str) -> dict[str, str]:
    words = [part for part in name.split(":") if "=" not in part]
    if len(words) > 2:
        raise ConfigError(f"Cannot compare {name!r}; write mode[:policy][:option=value...].")
    options = dict(part.split("=", 1) for part in name.split(":") if "=" in part)
    return dict(zip(("mode", "policy"), words, strict=False)) | options


def _open_subjects(workload: dict[str, Any], stack: contextlib.ExitStack) -> dict[str, Subject]:
    """All stay up for the whole benchmark, so that their repeats can take turns."""
    options = _ENGINE_OPTIONS()
    subjects: dict[str, Subject] = {
        url: UrlSubject(url, next(iter(common.keys_of(_API_KEY)), None)) for url in _URLS.value
    }
    wants_engine = options or _EMULATE.value or not subjects
    for name in _COMPARE.value or (["nebulajax"] if wants_engine else []):
        chosen = options | (_variant(name) if _COMPARE.value else {})
        llm: InternalLLM
        if _EMULATE.value:
            scenario = scenario_flags.make_scenario(chosen, transfers="profiled", **workload)
            llm = EmulatedLLM(scenario, chosen.get("ray_address"))
        elif _COMPARE.value:  # Nothing is chosen, so the variants differ only as their names say.
            source = chosen.pop("config", None)
            llm = InternalLLM.from_config(*settle_config(source, _ALL_COMPILED | chosen))
        else:
            llm = InternalLLM(**_ALL_COMPILED | chosen)
        subjects[name] = EngineSubject(stack.enter_context(llm))
    return subjects


def _prompts(count: int, workload: dict[str, Any]) -> Iterator[Any]:
    """Each run gets its own, or a prefix cache would answer all but the first."""
    seed = workload["seed"]
    file = _PROMPT_FILE()
    if not file:
        return iter(prompt_sources.synthetic_prompts(count, workload["prompt_tokens"], seed))
    if _EMULATE.value:
        raise ConfigError("Emulated devices read no text; use --prompt_tokens, not --prompts.")
    texts = prompt_sources.read_prompts(file)
    return iter(prompt_sources.draw_prompts(texts, count, seed))


def _loads(requests: int | None) -> list[tuple[int | None, int]]:
    """Each concurrency, with its number of requests."""
    if len(_CONCURRENCY.value) > 1:
        return [(each, requests or each) for each in dict.fromkeys(_CONCURRENCY.value)]
    concurrency = next(iter(_CONCURRENCY.value), None)
    return [(concurrency, requests or max(512 if _EMULATE.value else 16, concurrency or 0))]


def _result(repeats: list[dict[str, Any]], first: list[dict[str, Any]]) -> dict[str, Any]:
    rates = [run["tokens_per_s"] for run in repeats]
    ratios = [rate / run["tokens_per_s"] for rate, run in zip(rates, first, strict=True)]
    return repeats[rates.index(statistics.median_low(rates))] | {
        "tokens_per_s_range": {"min": min(rates), "max": max(rates)},
        "rate_over_first": statistics.median(ratios),
    }


def main() -> None:
    workload = _WORKLOAD()
    save = _TRACE_FILES()
    loads = _loads(workload.get("requests"))
    workload["requests"] = max(count for _, count in loads)
    prompts = _prompts(_REPEATS.value * sum(count for _, count in loads), workload)
    params = SamplingParams(
        max_tokens=workload["max_tokens"],
        temperature=_TEMPERATURE.value,
        ignore_eos=_IGNORE_EOS.value,
    )
    all_at_once = not _CONCURRENCY.value and not _RATE.value
    window = _WINDOW.value or ("authors" if _EMULATE.value and all_at_once else "whole")
    runs: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    results = {}
    with contextlib.ExitStack() as stack:
        subjects = _open_subjects(workload, stack)
        turns = [load for load in loads for _ in range(_REPEATS.value)]
        for concurrency, count in progress("Benchmarking", turns):
            own = list(itertools.islice(prompts, count))
            columns = [f"{name} x{concurrency}" if len(loads) > 1 else name for name in subjects]
            for column, subject in zip(columns, subjects.values(), strict=True):
                arrivals: dict[str, Any] = {"concurrency": concurrency, "rate": _RATE.value}
                trace = run_load(subject, own, params, seed=workload["seed"], **arrivals)
                window_ns = window_of(trace, window, count)
                runs[column].append(summarize(trace, *window_ns, subject.workers))
                results[column] = _result(runs[column], runs[columns[0]])
    if trace.jobs:
        save(trace, window_ns)

    kind = "emulated" if _EMULATE.value else "measured"
    if _JSON.value:
        common.print_json({"kind": kind, "window": window, "results": results, "runs": runs})
    else:
        print(f"{kind.capitalize()}, {window} window. The median of {_REPEATS.value} runs:")
        common.print_table(results)


if __name__ == "__main__":
    common.run(main)
