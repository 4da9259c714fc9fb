"""The `nebulajax` command: `nebulajax JOB [MODEL] [FLAGS]` runs `python -m launch.JOB`."""

import difflib
import runpy
import sys
import textwrap

from nebulajax.version import package_version

_GROUPS = {
    "Use a model": {
        "chat": "Talks with a model, here or on a server",
        "serve": "Serves a model over the OpenAI and Anthropic APIs, with a page to chat on",
        "generate": "Answers a prompt, or a file of them, such as a CSV",
        "run-batch": "Answers a batch file in OpenAI's form",
        "distill": "Trains a draft or a head for a model",
    },
    "Plan and check a deployment": {
        "bench": "Measures the engine, or any server",
        "plan": "Recommends a deployment for a model and some cards",
        "check": "Compiles a config for cards that are not there",
        "selftest": "Tests and times a config on this machine's devices",
        "profile": "Measures what each job costs",
        "simulate": "Simulates a deployment",
    },
}
_FOR_DEVELOPERS = (
    *("faults", "soak", "reproduce", "bench-cpu", "bench-divergence", "bench-embeddings"),
    *("bench-images", "bench-limits", "bench-options", "bench-padding", "bench-rollouts"),
    *("bench-rounds", "bench-server", "bench-start", "bench-step"),
)
JOBS = (*(job for jobs in _GROUPS.values() for job in jobs), *_FOR_DEVELOPERS)


def _usage() -> str:
    sections = [
        "Usage: nebulajax JOB [MODEL] [FLAGS]",
        "  nebulajax chat HuggingFaceTB/SmolLM2-1.7B-Instruct",
    ]
    for title, jobs in _GROUPS.items():
        lines = [f"  {name:10} {text}" for name, text in jobs.items()]
        sections.append("\n".join([f"{title}:", *lines]))
    developers = textwrap.fill(", ".join(_FOR_DEVELOPERS), 80, break_on_hyphens=False)
    sections.append(f"Work on the engine:\n{textwrap.indent(developers, '  ')}")
    return "\n\n".join([*sections, "`nebulajax JOB --help` has examples and flags."])


def main() -> None:
    job = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if job in ("-h", "--help", "help"):
        return print(_usage())
    if job in ("-v", "--version"):
        return print(package_version())
    if job.replace("_", "-") not in JOBS:
        close = "".join(f" Did you mean {e}?" for e in difflib.get_close_matches(job, JOBS, n=1))
        sys.exit(f"Error: there is no job {job!r}.{close}\n\n{_usage()}")
    runpy.run_module(f"launch.{job.replace('-', '_')}", run_name="__main__", alter_sys=True)
    return None
