"""vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.fields import Json, Templated, convert
from nebulajax.errors import RequestError
from nebulajax.server.http.sending import json_response
from nebulajax.server.schema import DetokenizeBody, TokenizeBody
from nebulajax.server.service import Service


def routes(service: Service) -> list[Route]:
    llm = service.llm
    tokenizer = service.target.tokenizer

    def tokenize(fields: Json) -> Json:
        body = convert(fields, TokenizeBody)
        chat = convert(fields, Templated)
        if (body.prompt is None) == (chat.messages is None):
            raise RequestError("Send a prompt or messages.", "prompt")
        if body.prompt is None:
            tokens = chat.token_ids(llm)
        else:
            tokens = llm.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
        spell = tokenizer.backend.id_to_token
        return {
            "count": len(tokens),
            "max_model_len": llm.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if body.return_token_strs else None,
        }

    def detokenize(fields: Json) -> Json:
        return {"prompt": llm.detokenize(convert(fields, DetokenizeBody).tokens)}

    async def tokenizer_info(request: Request) -> Response:
        template = tokenizer.loaded.chat_template
        if isinstance(template, dict):
            template = template.get("default")
        return json_response({**tokenizer.loaded.special_tokens_map, "chat_template": template})

    return [
        service.answering_route("/tokenize", tokenize),
        service.answering_route("/detokenize", detokenize),
        Route("/tokenizer_info", tokenizer_info),
    ]
