"""Draws a deployment, a workload and faults from a seed."""

import collections
import random
from collections.abc import Iterable, Mapping
from typing import Any

from nebulajax.kv.banks import BankState
from nebulajax.kv.pages import pages_for
from nebulajax.planning import modes
from nebulajax.protocol.images import DIGEST_BYTES, ImageSpan, PromptImage
from nebulajax.protocol.messages import Job, Limits, Role, Sampling
from nebulajax.sched.cost.profile import ModelProfile, Point
from nebulajax.sched.interface import LaneSpec, Origin, Settings, StoreSpec, Submit
from nebulajax.sim.faults.cluster import Cluster
from nebulajax.sim.faults.models import VOCAB
from nebulajax.sim.faults.world import MS

_CURVE = (Point(tokens=1, ms=2), Point(tokens=64, ms=6))
PROFILE = ModelProfile(
    model="fake",
    decode=_CURVE,
    prefill=_CURVE,
    weight_bytes=1,
    kv_token_bytes=1,
    restore_gb_per_s=1e-5,
    write_back_gb_per_s=1e-5,
)
_RING_PAGES = 13  # The least that is ever planned.
VARIANTS = ("pooled:paper", "pooled:resident", "paired", "colocated", "plain")


def settings(
    drafts: int = 1,
    targets: int = 1,
    variant: str = "pooled:paper",
    *,
    hosts: int = 1,
    host_pages: int = 64,
    cached_pages: int = 0,
    snapshots: int = 0,
    draft_context: int | None = None,
    draft_limits: Mapping[str, Any] | None = None,
    slack_ns: int = 3 * MS,
    lookup: bool = False,
    longer_chains: int = 0,
    features: Mapping[str, Any] | None = None,
    **limits: Any,
) -> Settings:
    mode, _, policy = variant.partition(":")
    roles = modes.worker_roles(mode, drafts, targets)
    features = features or {}
    defaults = {"batch_rows": 4, "shared_rows": 8, "prefill_tokens": 32, "pages": 32}
    limits = {**defaults, "context": 128, "depth": 4, **limits}
    limits.setdefault("slots", limits["shared_rows"])
    if Role.DRAFT not in roles[0] and not lookup:
        limits["depth"] = 0
    lookup_depth = limits["depth"] + longer_chains if lookup else 0
    contexts = {Role.DRAFT: draft_context or limits["context"], Role.TARGET: limits["context"]}

    def spec(index: int, role: Role) -> LaneSpec:
        store = StoreSpec(
            host=index % hosts, pages=host_pages, cached_pages=cached_pages, snapshots=snapshots
        )
        more: Any = (draft_limits or {}) if role is Role.DRAFT else {"lookup_depth": lookup_depth}
        model_limits = Limits(**limits | {"context": contexts[role], **more})
        return LaneSpec(limits=model_limits, profile=PROFILE, store=store)

    return Settings(
        policy=modes.policy_name(mode, policy),
        workers=tuple(
            {role: spec(index, role) for role in held} for index, held in enumerate(roles)
        ),
        max_active_requests=12,
        service_interval_ns={Role.DRAFT: 16 * MS, Role.TARGET: 13 * MS},
        slack_ns=slack_ns,
        has_runs=modes.has_runs(mode),
        index_tokens=512,
        **features,
    )


def submit(
    request: int,
    prompt: list[int],
    max_tokens: int,
    stop_token_ids: Iterable[int] = (),
    **origin: Any,
) -> Submit:
    """The sampling key tells the fake device whose row it has."""
    stops = frozenset(stop_token_ids)
    return Submit(
        request, prompt, max_tokens, Sampling(key=request), stops, origin=Origin(**origin)
    )


def run_schedule(seed: int) -> Cluster:
    """Raises at the first violation. Its `seen` counts what the schedule exercised."""
    pick = random.Random(seed)
    variant = pick.choice(VARIANTS + VARIANTS[:2] + VARIANTS[1:2])
    cluster = _draw_cluster(pick, seed, variant)
    _draw_requests(pick, cluster)
    for _ in range(pick.choice([0, 1, 2, 4, 8, 16])):
        cluster.at(pick.randint(0, pick.choice([30, 300, 1500]) * MS), _strike, pick, cluster)
    cluster.run().check_the_end()
    counters = cluster.scheduler.counters
    is_plain = not (
        cluster.scheduler.speculation.lookup_depth or cluster.not_finite or cluster.undecided
    )
    if cluster.agreement == 1 and is_plain:
        assert counters.accepted_tokens == counters.proposed_tokens, "a perfect draft was rejected"
    counted = ("preemptions", "migrations", "cached_tokens", "moves_copied", "moves_recomputed")
    cluster.seen += collections.Counter(
        {name.replace("_", " "): getattr(counters, name) for name in counted}
        | {"cancellations": len(cluster.cancelled - cluster.reasons.keys()), variant: 1}
        | {"rounds": len(cluster.rounds), "snapshots loaded": cluster.snapshots_loaded}
        | {"features read": cluster.features_read}
    )
    return cluster


def _draw_cluster(pick: random.Random, seed: int, variant: str) -> Cluster:
    """The limits are often tight, and the jobs' times far from the profile's."""
    context = pick.choice([24, 64, 128])
    rows = pick.randint(1, 6)
    state_limits: dict[str, Any] = {}
    if seed % 20 > 17:  # A model with windows, or a recurrent one.
        context, pages = (320, _RING_PAGES) if seed % 2 else (pick.choice([128, 224]), 1)
        state_limits = {"state_pages": pages, "state_capacity": pages * pick.choice([1, 2, 8])}
        state_limits |= {"is_recurrent": pages == 1, "snapshots": pick.choice([0, 2, 20])}
    least = pages_for(context)
    hosts = pick.choice([1, 1, 2, 3]) if "pooled" in variant else 1
    if seed % 20 in (15, 16, 17):
        state_limits = {"draft_limits": {"lag": 1, "block": pick.choice([0, 9, 16])}}
        hosts = 1
    auto_depth = pick.random() < 0.5
    longer_chains = pick.choice([0, 9]) if auto_depth and not state_limits else 0
    if variant == "colocated" and not state_limits and pick.random() < 0.3:
        state_limits = {"draft_limits": {"has_kv": False}}  # The target's own copy.
    chosen = settings(
        pick.choice([0, 1, 1, 2, 3]),
        pick.randint(1, 3),
        variant,
        hosts=hosts,
        host_pages=least * pick.choice([1, 2, 4, 20]),
        cached_pages=pick.choice([0, 2, 100]),
        draft_context=pick.choice([context, context, context // 2]),
        slack_ns=pick.choice([0, 3 * MS, 100 * MS]),
        batch_rows=rows,
        shared_rows=pick.randint(rows, 2 * rows),
        prefill_tokens=max(pick.choice([1, 7, 7, 16, 16, 64, 64]), 7 * bool(state_limits)),
        depth=pick.randint(0, 8),
        pages=least * pick.choice([1, 2, 10]),
        context=context,
        slots=pick.choice([2 * rows, 2 * rows, 30]),
        lookup=pick.random() < 0.5,
        longer_chains=longer_chains,
        **state_limits,
        features={
            "auto_depth": auto_depth,
            "shared_cores": hosts == 1 and pick.random() < 0.3,
            "copies_take_cores": pick.random() < 0.3,
            # In four schedules of seven. Another draw would change those that the tests replay.
            "copies_last_pages": hosts == 1 and seed % 7 < 4,
        },
    )
    return Cluster(
        chosen,
        seed,
        agreement=pick.choice([0, 0.7, 1]),
        stalls=pick.choice([0, 0.05]),
        replays=pick.choice([0, 0.1]),
        job_ms={job: pick.choice([0.5, 8, 8, 30]) for job in Job},
    )


def _draw_requests(pick: random.Random, cluster: Cluster) -> None:
    context = cluster.settings.workers[-1][Role.TARGET].limits.context
    spread_ns = pick.choice([0, 50 * MS, 1000 * MS])
    count = pick.randint(1, 14)
    while (index := len(cluster.requests)) < count:
        prompt = pick.choices(range(VOCAB), k=pick.randint(1, pick.choice([4, context - 1])))
        if index and pick.random() < 0.5:
            shared = cluster.truth[pick.randrange(index)][: pick.randint(1, context)]
            prompt = (shared + prompt[: pick.randint(0, 9)])[: context - 1]
        room = context - len(prompt)
        arrival_ns = pick.randint(0, spread_ns)
        max_tokens = pick.choice([room, pick.randint(1, room), pick.randint(1, min(room, 20))])
        stops = pick.choice([(), (), (0,), (1, 2, 3)])
        samples = pick.choice([1, 1, 1, 1, 1, 2, 6])
        origin = {"client": pick.choice("aab"), "call": pick.choice([None, None, 0])}
        origin |= {"leader": index, "call": index} if samples > 1 else {}
        images = _draw_images(cluster, index, len(prompt))
        for own in range(index, index + samples):
            request = submit(own, prompt, max_tokens, stops, **origin)._replace(images=images)
            if (luck := pick.random()) < 0.25:
                cluster.cancel(
                    arrival_ns + 1 + pick.randint(0, pick.choice([5, 100, 600]) * MS), own
                )
            elif luck < 0.28:
                cluster.killers[own] = pick.choice(list(Job))
            elif luck < 0.31:
                cluster.not_finite[own] = len(prompt) + pick.randrange(max_tokens)
            elif luck < 0.36:
                cluster.undecided.add(own)
            cluster.submit(arrival_ns, request)


def _draw_images(cluster: Cluster, index: int, prompt_length: int) -> list[PromptImage]:
    """In every third schedule, all prompts have images in the same places, and few differ."""
    if cluster.seed % 3:
        return []
    limits = cluster.settings.workers[-1][Role.TARGET].limits
    places = random.Random(cluster.seed)
    contents = random.Random(f"{cluster.seed} {index}")
    is_whole = not limits.is_recurrent and places.random() < 0.5
    images: list[PromptImage] = []
    end = 0
    while True:
        start = end + places.randint(1, 30)
        end = start + places.randint(1, limits.prefill_tokens if is_whole else 40)
        if end >= prompt_length:
            return images
        digest = contents.choice([b"a", b"a", b"a", b"b"]) * DIGEST_BYTES
        images.append(PromptImage(ImageSpan(start, end, digest, is_whole=is_whole), digest))


def _strike(pick: random.Random, cluster: Cluster) -> None:
    worker = pick.choice(cluster.workers)
    luck = pick.random()
    is_pooled = cluster.settings.policy != "cohorts"
    # Heads and copies of last pages are for one machine, so they never outlive their host.
    is_one_machine = cluster.scheduler.fleet.lag or cluster.settings.copies_last_pages
    if is_pooled and luck < 0.1:
        cluster.add(like=worker)
    elif is_pooled and luck < 0.2:
        cluster.drain(worker)
    elif is_pooled and luck < 0.3 and not is_one_machine:
        cluster.cut_off(worker.host)
    elif luck < 0.45:
        cluster.crash(worker, unnoticed_ms=pick.choice([0.3, 300]))
    else:
        worker.crashes_in = pick.choice(list(BankState))
