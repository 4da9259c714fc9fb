"""Chooses which proposals a verify job takes, from the draft's and those that lookup finds."""

import itertools
import math
import operator

from nebulajax.models.drafters.lookup import as_text, look_up
from nebulajax.protocol.messages import Job, Role
from nebulajax.sched.cost.profile import Workload
from nebulajax.sched.speculation.acceptance import DraftAcceptance, LookupAcceptance
from nebulajax.sched.state import Batch, Request, Row

# For each of a request's proposals, the chance that it is accepted along with all before it.
Survivals = list[float]

_SIZES_TRIED = 16  # Of a verify job, between no proposals and all.


def gather_proposals(
    request: Request,
    reach: int,
    lookup_depth: int,
    drafts: DraftAcceptance,
    lookups: LookupAcceptance,
) -> Survivals:
    """Sets a request's proposals to its draft, extended by lookup, or else to lookup's alone.

    It takes whichever should commit more tokens. `reach` is the length that the request has pages
    for.
    """
    state = request.draft_state
    draft_chances = drafts.chances(state)
    if not lookup_depth:
        state.proposals = state.draft
        return _survivals(draft_chances)

    longest = min(reach, request.max_length - 1)
    room = min(lookup_depth, longest - len(request.tokens))
    state.lookup_text += as_text(request.tokens[len(state.lookup_text) :])
    state.match = look_up(state.lookup_text, room)
    lookup_alone = _survivals(lookups.chances(state.match))
    if state.draft:
        extension = look_up(state.lookup_text + as_text(state.draft), room - len(state.draft))
        extended_draft = _survivals(draft_chances + lookups.chances(extension))
        if sum(extended_draft) >= sum(lookup_alone):
            state.proposals = state.draft + extension.tokens
            return extended_draft
    state.proposals = state.match.tokens
    return lookup_alone


def trim_proposals(
    batch: Batch, rows: list[Row], survivals: list[Survivals], idle_ns: float
) -> None:
    """Keeps the batch's likeliest proposals, as many as give the most tokens a second.

    `idle_ns` is how long the target usually waits between two jobs.
    """
    # A row's survivals only fall, so any number of the likeliest is a prefix of each row's.
    likeliest = sorted(
        [(-chance, index) for index, chances in enumerate(survivals) for chance in chances]
    )
    # Each row commits one token whatever is verified.
    gains = [-negated_chance for negated_chance, _ in likeliest]
    expected_tokens = list(itertools.accumulate(gains, initial=float(len(rows))))
    prefill_tokens = sum(
        [row.reach - row.request.kv[Role.TARGET].valid for row in batch.prefilling]
    )
    context = sum([len(row.request.tokens) for row in rows])

    def tokens_per_ns(kept: int) -> float:
        workload = Workload(Job.VERIFY, len(rows) + kept + prefill_tokens, 1, context)
        job_ns = max(batch.lane.cost.job_ns(workload), 1)
        return expected_tokens[kept] / (idle_ns + job_ns)

    step = math.ceil(len(likeliest) / _SIZES_TRIED)
    sizes = [*range(len(likeliest), 0, -step), 0]
    best_size = max(sizes, key=tokens_per_ns)

    counts = [0] * len(rows)
    for _, index in likeliest[:best_size]:
        counts[index] += 1
    for row, count in zip(rows, counts, strict=True):
        state = row.request.draft_state
        state.proposals = state.proposals[:count]


def _survivals(chances: list[float]) -> Survivals:
    return list(itertools.accumulate(chances, operator.mul))
