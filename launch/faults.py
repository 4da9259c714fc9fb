"""Runs the scheduler and worker control through random faults, and checks every step.

nebulajax faults --schedules=10000
nebulajax faults --seed=4711 --schedules=1    # Replays one.
"""

import collections
import concurrent.futures
import gc
import sys
import traceback

import tqdm
from absl import flags

from launch import common
from nebulajax.sim.faults.schedules import run_schedule
from nebulajax.text.progress import progress

_SCHEDULES = flags.DEFINE_integer("schedules", 1000, "how many to run", 1)
_SEED = flags.DEFINE_integer("seed", 0, "the first one's; the others follow it", 0)
_PROCESSES = flags.DEFINE_integer("processes", None, "how many run at once; one for each core", 1)
_JSON = flags.DEFINE_bool("json", False, "print one JSON object")


def _collect_seldom() -> None:
    """A schedule makes a great many small objects, and all of them last until its end."""
    gc.set_threshold(200_000)


def _outcome(seed: int) -> collections.Counter[str] | str:
    try:
        return run_schedule(seed).seen
    except Exception:
        return traceback.format_exc()


def main() -> None:
    seeds = range(_SEED.value, _SEED.value + _SCHEDULES.value)
    seen = collections.Counter[str]()
    failed = []
    with concurrent.futures.ProcessPoolExecutor(
        _PROCESSES.value, initializer=_collect_seldom
    ) as pool:
        outcomes = zip(seeds, pool.map(_outcome, seeds, chunksize=8), strict=True)
        for seed, outcome in progress("Simulating", outcomes, total=len(seeds)):
            if isinstance(outcome, str):
                tqdm.tqdm.write(f"Seed {seed}: {outcome}", sys.stderr)
                failed.append(seed)
            else:
                seen += outcome
    report = {"schedules": len(seeds), "violations": len(failed), "met": dict(sorted(seen.items()))}
    if _JSON.value:
        common.print_json({"kind": "simulated", **report, "failed_seeds": failed})
    else:
        common.print_table({"simulated": report})
    if failed:
        sys.exit(f"Replay the first violation with --seed={failed[0]} --schedules=1.")


if __name__ == "__main__":
    common.run(main)
