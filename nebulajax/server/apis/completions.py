"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

import functools

from starlette.routing import Route

from nebulajax.engine.fields import Json, convert
from nebulajax.server.replies import CompletionReply
from nebulajax.server.schema import CompletionBody
from nebulajax.server.service import Generation, Service, ignored_fields


def routes(service: Service) -> list[Route]:
    return [
        service.generating_route("/v1/completions", functools.partial(_prepare, service)),
        service.generating_route("/v1/chat/completions", service.prepare_chat),
    ]


def _prepare(service: Service, fields: Json) -> Generation:
    body = convert(fields, CompletionBody)
    changes: Json = {"logprobs": body.logprobs, "timeout_s": service.deadline_for(body)}
    if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
        changes["prompt_logprobs"] = body.logprobs
    if body.echo and body.token_limit == 0:
        changes["max_tokens"] = 1
    params = body.sampling_params(**changes)

    prompts = body.prompts
    if not body.add_special_tokens:
        encode = functools.partial(
            service.target.tokenizer.encode,
            context=service.llm.max_model_len,
            add_special_tokens=False,
            must_fit=True,
            is_truncated=bool(params.truncate_prompt_tokens),
        )
        prompts = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    stream = service.llm.stream(prompts, params)
    reply = CompletionReply(body, service.names[0], service.target, stream.prompt_token_ids)
    return Generation(
        body, stream, reply, ignored_fields(fields, body, unused=service.unused_fields)
    )
