"""Turns checked prompts into the scheduler's requests, with the model's defaults filled in."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence

from nebulajax.engine.prompts import CheckedPrompt
from nebulajax.engine.samples import Deliver, PromptScores, Sample
from nebulajax.errors import RequestError
from nebulajax.kv.pages import PAGE_TOKENS
from nebulajax.models.loading.checkpoint import Checkpoint
from nebulajax.planning.plan import Plan
from nebulajax.protocol.messages import LogitOptions, Sampling
from nebulajax.protocol.steps import MOST_STOP_TOKENS
from nebulajax.sched.interface import Origin, Submit
from nebulajax.text.detokenizer import Detokenizer

_COLDEST = 1e-5  # Below this temperature, dividing by it could overflow, and sampling is greedy.

_ids = itertools.count()  # Of calls and requests.


def make_samples(
    prompts: Sequence[CheckedPrompt], plan: Plan, deliver: Deliver, caller: Origin, tenant: str
) -> list[Sample]:
    """The samples of one call: `n` for each prompt."""
    model = plan.target
    caller = caller._replace(call=next(_ids))
    samples = []
    for prompt_index, prompt in enumerate(prompts):
        params = prompt.params
        prompt_scores = None if params.prompt_logprobs is None else PromptScores()
        new_detokenizer = functools.partial(
            Detokenizer, model.tokenizer, prompt.token_ids, params, is_chat=prompt.is_chat
        )
        for index, submit in enumerate(_submits(prompt, plan, caller, tenant)):
            sample = Sample(
                submit=submit,
                prompt_index=prompt_index,
                index=index,
                model=model,
                detokenizer=new_detokenizer() if params.detokenize else None,
                stop_detector=new_detokenizer() if params.stop_strings else None,
                prompt_scores=prompt_scores,
                deliver=deliver,
                timeout_s=params.timeout_s,
                stop_token_ids=params.stop_token_ids or (),
                keeps_stop_token=params.include_stop_str_in_output,
                adapter=prompt.adapter,
                images=prompt.images,
            )
            samples.append(sample)
    return samples


def _submits(prompt: CheckedPrompt, plan: Plan, caller: Origin, tenant: str) -> Iterator[Submit]:
    """A request for each sample of one prompt."""
    model = plan.target
    params = prompt.params
    requests = [next(_ids) for _ in range(params.n)]
    max_tokens = _max_tokens(prompt, plan)
    stop_token_ids = _stop_token_ids(prompt, model)

    # The other samples wait for the first, if it leaves them a page of KV or the prompt's scores.
    has_work_to_share = len(prompt.token_ids) > PAGE_TOKENS or params.prompt_logprobs is not None
    leader = requests[0] if params.n > 1 and has_work_to_share else None
    cache_salt = f"{tenant}\0{params.cache_salt or ''}".encode(errors="surrogatepass")
    origin = caller._replace(salt=cache_salt, leader=leader)

    for index, request in enumerate(requests):
        logit_options = _logit_options(prompt, plan, request, stop_token_ids, is_first=index == 0)
        sampling = _sampling(prompt, model, index, logit_options)
        yield Submit(
            request,
            prompt.token_ids,
            max_tokens,
            sampling,
            stop_token_ids,
            prefilled=plan.prefilled,
            origin=origin,
            prediction=prompt.prediction,
        )


def _max_tokens(prompt: CheckedPrompt, plan: Plan) -> int:
    """The least of what the request, the engine and the context allow."""
    requested = prompt.params.max_tokens or plan.context
    engine_limit = plan.target.sampling_defaults.get("max_tokens", plan.context)
    context_room = plan.context - len(prompt.token_ids)
    return int(min(requested, engine_limit, context_room))


def _stop_token_ids(prompt: CheckedPrompt, model: Checkpoint) -> frozenset[int]:
    requested = frozenset(map(int, prompt.params.stop_token_ids or ()))
    # Nothing may follow the end of a grammar.
    if prompt.params.ignore_eos and not prompt.grammar.whole:
        return requested
    stop_token_ids = model.eos_token_ids | requested
    if len(stop_token_ids) > MOST_STOP_TOKENS:
        raise RequestError(
            f"With the model's own, there are {len(stop_token_ids)} stop tokens, and a request can "
            f"have {MOST_STOP_TOKENS}; name fewer, or override the model's eos_token_id.",
            "stop_token_ids",
        )
    return stop_token_ids


def _setting(prompt: CheckedPrompt, model: Checkpoint, name: str, default: float) -> float:
    """A sampling setting: the request's, or else the model's, or else `default`."""
    value = getattr(prompt.params, name)
    if value is None:
        value = model.sampling_defaults.get(name, default)
    return float(value)


def _sampling(
    prompt: CheckedPrompt, model: Checkpoint, sample_index: int, logit_options: LogitOptions | None
) -> Sampling:
    temperature = _setting(prompt, model, "temperature", 1)
    if temperature < _COLDEST:
        return Sampling(logit_options=logit_options)
    top_k = int(_setting(prompt, model, "top_k", 0))
    digest = hashlib.blake2b(f"{prompt.seed} {sample_index}".encode(), digest_size=8).digest()
    return Sampling(
        temperature=temperature,
        top_k=top_k if 0 < top_k < model.weights.spec.vocab_size else 0,
        top_p=_setting(prompt, model, "top_p", 1),
        min_p=_setting(prompt, model, "min_p", 0),
        key=int.from_bytes(digest, "little"),
        logit_options=logit_options,
    )


def _logit_options(
    prompt: CheckedPrompt,
    plan: Plan,
    request: int,
    stop_token_ids: frozenset[int],
    *,
    is_first: bool,
) -> LogitOptions | None:
    """The options that change or report logits, or None if the request has none of them."""
    params = prompt.params
    prompt_length = len(prompt.token_ids)
    delays_stop = params.min_tokens > 0 and bool(stop_token_ids)
    prompt_logprobs = params.prompt_logprobs if is_first else None
    logit_options = LogitOptions(
        request=request,
        prompt_length=prompt_length,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=_setting(prompt, plan.target, "repetition_penalty", 1),
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        min_tokens=int(params.min_tokens) if delays_stop else 0,
        grammar=prompt.grammar.whole,
        answer_grammar=prompt.grammar.answer_only,
        bad_words=list(prompt.bad_words),
        allowed=prompt.allowed,
        logprobs=None if params.logprobs is None else int(params.logprobs),
        processes_logprobs=plan.processes_logprobs and params.logprobs is not None,
        prompt_logprobs=None if prompt_logprobs is None else int(prompt_logprobs),
    )
    is_neutral = logit_options == LogitOptions(request=request, prompt_length=prompt_length)
    return None if is_neutral else logit_options
