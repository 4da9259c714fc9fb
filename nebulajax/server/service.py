"""What the generating routes are built from: the engine, and the steps from a body to a reply."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nebulajax.engine.adapters import KeptAdapter
from nebulajax.engine.fields import Json, Templated, convert
from nebulajax.engine.llm import InternalLLM
from nebulajax.engine.stream import Stream
from nebulajax.errors import ConfigError
from nebulajax.server import schema
from nebulajax.server.backlog import Backlog
from nebulajax.server.base_service import MOST_NAMED, BaseService, not_served
from nebulajax.server.errors import ErrorShape, openai_error
from nebulajax.server.http.access_log import add_to_log
from nebulajax.server.http.gate import client_for
from nebulajax.server.http.sending import EventStream, json_response, whole_response
from nebulajax.server.monitor import Monitor
from nebulajax.server.proposers import by_proposer
from nebulajax.server.replies import ChatReply, Reply
from nebulajax.server.tool_choice import offer_tools, with_instruction

# Several times what a chunk costs. With many streams their chunks then grow, and the event loop has
# time left to accept and to refuse.
_REST_S = 0.0004


class Generation(NamedTuple):
    """A request that is checked and tokenized, and ready to run."""

    body: schema.GenerationBody
    stream: Stream
    reply: Reply
    ignored: str  # The fields that mean nothing here.


class Service(BaseService):
    """A route's function is given the body's fields in a thread, as tokenizing can take a while."""

    def __init__(
        self, llm: InternalLLM, names: list[str], monitor: Monitor, timeout_s: float | None
    ) -> None:
        if taken := set(names) & set(llm.engine.adapters.named):
            raise ConfigError(f"{min(taken)} names both the model and an adapter; rename one.")
        super().__init__(llm, names, monitor, timeout_s)
        self.target = llm.engine.plan.target
        if not any(worker.start.compiles_behind for worker in llm.engine.plan.workers):
            self.target.token_bytes(0)  # The first takes a second, in which streams would wait.

    @classmethod
    def for_one_client(cls, llm: InternalLLM, names: list[str]) -> Self:
        """For a job in this process, which needs no bound on its queue and no deadline."""
        backlog = Backlog(2**31, lambda: llm.engine.backlog)
        return cls(llm, names, Monitor(names[0], llm.stats, backlog), None)

    @property
    def models(self) -> dict[str, Json]:
        models = super().models
        adapter = {"parent": self.names[0]} | models[self.names[0]]
        return models | dict.fromkeys(self.llm.engine.adapters.named, adapter)

    def check_serving(self) -> None:
        self.llm.engine.check_serving()

    def generating_route(
        self, path: str, prepare: Callable[[Json], Generation], shape: ErrorShape = openai_error
    ) -> Route:
        """A POST whose reply is generated. `shape` is for an error in the middle of a stream."""

        async def endpoint(request: Request) -> Response:
            arrival_s = time.monotonic()
            backlog = self.monitor.backlog
            client = client_for(request)
            with contextlib.ExitStack() as preparing:
                body, stream, reply, ignored = await self.uploads.prepare(
                    request,
                    lambda raw: self._for_its_model(prepare, schema.decode_fields(raw)),
                    on_arrival=lambda: preparing.enter_context(backlog.preparing(client.name)),
                )
            self.llm.engine.check_awake()  # Now, since a stream sends its status first.
            stream.client, stream.tenant = client
            stream.rest_s = _REST_S
            add_to_log(request, lambda: reply.token_counts)
            with contextlib.ExitStack() as held:
                held.enter_context(backlog.holding(stream, body.n * len(stream.prompt_token_ids)))
                deltas = self.monitor.watch(stream, body.n, arrival_s)
                if body.return_proposers:
                    deltas = by_proposer(deltas)
                response: Response
                if body.stream:
                    response = EventStream(deltas, reply, shape, held.pop_all())
                else:
                    response = await whole_response(request, deltas, reply)
            if ignored:
                response.headers["X-Ignored-Fields"] = ignored
            return response

        return Route(path, endpoint, methods=["POST"])

    def answering_route(self, path: str, answer: Callable[[Json], Json]) -> Route:
        """A POST that is answered without the model."""

        async def endpoint(request: Request) -> Response:
            return await self.uploads.prepare(
                request, lambda raw: json_response(answer(self._fields(raw)))
            )

        return Route(path, endpoint, methods=["POST"])

    def prepare_chat(
        self, fields: Json, make_reply: Callable[..., Reply] = ChatReply
    ) -> Generation:
        """For the fields of a chat completion, into which the other APIs translate theirs."""
        body = convert(fields, schema.ChatBody)
        chat = convert(fields, Templated)
        chat.tools, structure, instruction = offer_tools(body, chat.tools)
        if instruction and chat.messages:
            chat.messages = with_instruction(chat.messages, instruction)
        params = body.sampling_params(
            logprobs=body.top_logprobs if body.logprobs else None,
            timeout_s=self.deadline_for(body),
            structured_outputs=structure,
        )
        stream = self.llm.open_chat(chat.prompt_for(self.llm, params), params)
        prompts = stream.prompt_token_ids
        reply = make_reply(body, self.names[0], self.target, prompts, tools=chat.tools)
        unused = [*chat.unused_fields(self.target.tokenizer), *self.unused_fields]
        if not structure and any(tool["function"].get("strict") for tool in chat.tools):
            fields |= {"tools.strict": True}  # Only a grammar could hold a call to its schema.
        return Generation(body, stream, reply, ignored_fields(fields, body, chat, unused=unused))

    @property
    def unused_fields(self) -> list[str]:
        """Those that have no effect with this engine's options."""
        lanes = self.llm.engine.plan.workers[-1].lanes.values()
        return [] if any(lane.limits.lookup_depth for lane in lanes) else ["prediction"]

    def deadline_for(self, body: schema.GenerationBody) -> float | None:
        """The shorter of the request's own timeout and the server's."""
        limits = (body.timeout_s, self.timeout_s)
        return min((limit for limit in limits if limit is not None), default=None)

    def adapter_named(self, name: str) -> KeptAdapter | None:
        """None for one of the model's own names. Any other is a 404."""
        if name in self.names:
            return None
        adapters = self.llm.engine.adapters.named
        if name not in adapters:
            raise not_served(name, [self.names[0], *adapters])
        return adapters[name]

    def _for_its_model(self, prepare: Callable[[Json], Generation], fields: Json) -> Generation:
        name = self.take_name(fields)
        adapter = self.adapter_named(name)
        generation = prepare(fields)
        if adapter:
            generation.stream.use_adapter(adapter)
            generation.reply.rename(name)
        return generation

    def _fields(self, raw: bytes) -> Json:
        fields = schema.decode_fields(raw)
        self.adapter_named(self.take_name(fields))
        return fields


def ignored_fields(fields: Json, *used: msgspec.Struct, unused: Sequence[str] = ()) -> str:
    """The header that names what had no effect."""
    known = {name for struct in used for name in struct.__struct_fields__}
    names = [name for name in fields if name not in known or name in unused][:MOST_NAMED]
    return ", ".join(re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?" for name in names)
