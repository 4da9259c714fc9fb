"""Runs engines on two hosts through each scenario, and prints what came of each as JSON."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import psutil

from nebulajax import ConfigError, SamplingParams
from nebulajax.sched.requests.moves import Mover
from tests.support import engines, two_hosts
from tests.support.engines import eventually, random_prompt

PROMPTS = [random_prompt(length) for length in range(20, 68, 4)]
PARAMS = SamplingParams(max_tokens=150, seed=1, ignore_eos=True)


def scenario(name, llm, in_mid_stream=lambda: None):
    async def read():
        tokens, pending = [[] for _ in PROMPTS], [in_mid_stream]
        async for delta in llm.stream(PROMPTS, PARAMS):
            tokens[delta.prompt_index] += delta.token_ids
            if pending and all(tokens):
                await asyncio.to_thread(pending.pop())
        return tokens

    places = sorted(f"{each['role']} {each['host'][-1]}" for each in llm.stats()["workers"])
    print(
        json.dumps({name: {"tokens": asyncio.run(read()), "places": places} | llm.stats()}),
        flush=True,
    )


def remote_target(llm):
    places = {(each["role"], each["host"]): each["index"] for each in llm.stats()["workers"]}
    return places.get(("target", two_hosts.THERE))


def is_our_actor(process):
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()).startswith(("ray::Claim", "ray::Agent"))


def main(model):
    def start(**options):
        cluster = {"ray_address": two_hosts.ADDRESS, "worker_timeout_s": 4, "depth": 5}
        return engines.start(model, model, **cluster | options)

    def settled(llm):
        eventually(lambda: {each["state"] for each in llm.stats()["workers"]} == {"ready"}, 120)

    with two_hosts.cluster(cpus=4) as other:
        os.environ["HF_TOKEN"] = "ours"  # Only now, so that Ray's processes lack it.
        try:
            start(target_workers=9)
        except ConfigError as error:
            print(json.dumps({"too many": str(error)}))
        # For this model, recomputing would be cheaper.
        Mover._costs_ns = lambda *_: (1e6, 1e7)  # noqa: SLF001
        with start() as llm:
            scenario("apart", llm)
            workers = [psutil.Process(each["pid"]) for each in llm.stats()["workers"]]
            processes = [psutil.Process(), *workers]
            scores = [Path(f"/proc/{each.pid}/oom_score_adj").read_text() for each in processes]
            tokens = [each.environ().get("HF_TOKEN") for each in workers]
            actors = [each for each in psutil.process_iter() if is_our_actor(each)]
            inherited = {
                "nice": [each.nice() for each in processes + actors],
                "oom": scores,
                "token": tokens,
            }
            print(json.dumps({"inherited": inherited}))
            llm.add_worker("draft"), llm.add_worker("target")
            scenario("spread", llm)
            scenario("drained", llm, lambda: llm.remove_worker(remote_target(llm)))
            llm.add_worker("target")
            scenario("cut off", llm, lambda: other.link("down"))
            other.link("up")
            settled(llm)
            llm.add_worker("target")  # The first host is full, since it took the lost workers.
            scenario("killed", llm, other.kill)


if __name__ == "__main__":
    main(sys.argv[1])
