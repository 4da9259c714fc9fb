"""What a batch's rows are given, once their predecessors have finished."""

import msgspec

from nebulajax.protocol.messages import Job, Role, RowInput
from nebulajax.sched.speculation.acceptance import common_prefix_length
from nebulajax.sched.speculation.depth import Speculation
from nebulajax.sched.state import Batch, Request, Row

_MASKED = RowInput()


def inputs_for(batch: Batch, speculation: Speculation, draft_context: int) -> list[RowInput]:
    role = batch.lane.role
    if batch.job is Job.DRAFT:
        inputs = _to_draft(batch.decoding, speculation, draft_context)
    elif batch.job is Job.VERIFY:
        speculation.propose(batch)
        inputs = _to_verify(batch.decoding)
    else:
        inputs = []
    inputs += [_to_prefill(row, role) for row in batch.prefilling]
    if batch.lane.limits.lag:
        inputs = [_for_head(*each) for each in zip(batch.rows, inputs, strict=True)]
    return [
        _with_history(given, row.request, role) if given.sampling.logit_options else given
        for row, given in zip(batch.rows, inputs, strict=True)
    ]


def _to_draft(rows: list[Row], speculation: Speculation, context: int) -> list[RowInput]:
    inputs = []
    role = Role.DRAFT
    floors = speculation.floors(rows)
    for row, floor in zip(rows, floors, strict=True):
        request = row.request
        tokens = request.tokens
        start = request.kv[role].valid
        # The round was opened before the last verdict, which may have left less room.
        depth = min(request.depth, request.max_length - 1 - len(tokens), context + 1 - len(tokens))
        if depth <= 0 or request.is_masked:
            inputs.append(_MASKED)
        else:
            inputs.append(RowInput(start, tokens[start:], depth, request.sampling, floor))
    return inputs


def _to_verify(rows: list[Row]) -> list[RowInput]:
    inputs = []
    role = Role.TARGET
    for row in rows:
        if (request := row.request).is_masked:
            inputs.append(_MASKED)
            continue
        tokens = request.tokens
        start = request.kv[role].valid
        draft_state = request.draft_state
        if draft_state.proposals is not draft_state.draft:
            request.kv[Role.DRAFT].roll_back(
                len(tokens) + common_prefix_length(draft_state.draft, draft_state.proposals)
            )
        fed = tokens[start:] + draft_state.proposals
        inputs.append(RowInput(start, fed, len(fed), request.sampling))
    return inputs


def _to_prefill(row: Row, role: Role) -> RowInput:
    if (request := row.request).is_masked:
        return _MASKED
    start = request.kv[role].valid
    tokens = request.tokens
    first_token = role is Role.TARGET and row.reach == len(tokens)
    return RowInput(start, tokens[start : row.reach], int(first_token), request.sampling)


def _for_head(row: Row, given: RowInput) -> RowInput:
    """The target has no feature yet for the last token, and a draft job must read one position."""
    if not given.tokens:
        return given
    tokens = row.request.tokens
    end = min(given.start + len(given.tokens), len(tokens) - 1)
    start = min(given.start, end - 1)
    pages = row.request.kv[Role.TARGET].pages
    changes = {"start": start, "tokens": tokens[start + 1 : end + 1], "source_pages": pages}
    return msgspec.structs.replace(given, **changes)


def _with_history(given: RowInput, request: Request, role: Role) -> RowInput:
    """Adds the request's own tokens, where its options need them."""
    logit_options = given.sampling.logit_options
    start = given.start
    assert logit_options is not None
    is_target = role is Role.TARGET
    needs_history = given.samples and (
        logit_options.has_penalty
        or logit_options.bad_words
        or (logit_options.grammar and is_target)
    )
    scores_prompt = is_target and request.scores_prompt
    if not is_target:  # A draft runs unmasked.
        logit_options = msgspec.structs.replace(
            logit_options, grammar="", answer_grammar="", allowed=b""
        )
    return msgspec.structs.replace(
        given,
        sampling=msgspec.structs.replace(given.sampling, logit_options=logit_options),
        history=request.tokens[: start + bool(given.source_pages)] if needs_history else [],
        followers=request.tokens[start + 1 : start + 1 + len(given.tokens)]
        if scores_prompt
        else [],
    )
