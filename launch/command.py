"""The `nebulajax` command: `nebulajax JOB [MODEL] [FLAGS]` runs `python -m launch.JOB`."""

import difflib
import importlib.metadata
import runpy
import sys

JOBS = {
    "serve": "Serves a model over the OpenAI and Anthropic APIs",
    "generate": "Answers a prompt, or a file of them",
    "run-batch": "Answers a batch file in OpenAI's form",
    "distill": "Trains a draft or a head for a model",
    "bench": "Measures the engine, or any server",
    "plan": "Recommends a deployment for a model and some cards",
    "check": "Compiles a config for cards that are not there",
    "selftest": "Tests and times a config on this machine's devices",
    "profile": "Measures what each job costs",
    "simulate": "Simulates a deployment",
}


def _usage() -> str:
    jobs = "".join(f"  {name:10} {text}\n" for name, text in JOBS.items())
    return (
        f"Usage: nebulajax JOB [MODEL] [FLAGS]\n\n{jobs}\n`nebulajax JOB --help` lists the flags."
    )


def main() -> None:
    job = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if job in ("-h", "--help", "help"):
        return print(_usage())
    if job in ("-v", "--version"):
        return print(importlib.metadata.version("nebulajax"))
    if job.replace("_", "-") not in JOBS:
        close = "".join(f" Did you mean {e}?" for e in difflib.get_close_matches(job, JOBS, n=1))
        sys.exit(f"Error: there is no job {job!r}.{close}\n\n{_usage()}")
    sys.argv[1:] = ["--help" if each == "-h" else each for each in sys.argv[1:]]
    runpy.run_module(f"launch.{job.replace('-', '_')}", run_name="__main__", alter_sys=True)
    return None
