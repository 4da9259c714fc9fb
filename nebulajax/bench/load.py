"""Sends prompts to a target, all at once, at a fixed concurrency or at a Poisson rate."""

import asyncio
import random
import time
from collections.abc import Sequence

from nebulajax.bench.targets import Prompt, Target
from nebulajax.params import SamplingParams
from nebulajax.trace import RequestRecord, Trace


def run_load(
    target: Target,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int = 0,
) -> Trace:
    trace, generator = Trace(jobs=target.begin_run()), random.Random(seed)

    async def request(prompt: Prompt, delay_s: float, slots: asyncio.Semaphore) -> None:
        await asyncio.sleep(delay_s)
        async with slots:
            record = RequestRecord(time.monotonic_ns())
            trace.requests.append(record)
            async for tokens in target.stream(prompt, params):
                record.deliveries.append((time.monotonic_ns(), tokens))
            record.finished = bool(record.deliveries)

    async def all_requests() -> None:
        slots, delay_s, requests = asyncio.Semaphore(concurrency or len(prompts)), 0.0, []
        for prompt in prompts:
            requests.append(request(prompt, delay_s, slots))
            delay_s += generator.expovariate(rate) if rate else 0
        await asyncio.gather(*requests)
        await asyncio.sleep(0.1)  # The last jobs are recorded when their write-backs end.

    asyncio.run(all_requests())
    return trace
