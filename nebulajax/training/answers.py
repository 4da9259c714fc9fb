"""The target's answers, with its likeliest tokens at each position: making and storing them."""

import os
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Float, Int

from nebulajax.batch.answering import keep_busy
from nebulajax.engine.llm import LLM, InternalLLM
from nebulajax.errors import EngineError
from nebulajax.models.loading.checkpoint import open_checkpoint
from nebulajax.outputs import RequestOutput
from nebulajax.params import MAX_LOGPROBS, SamplingParams
from nebulajax.protocol.framing import LENGTH, frame
from nebulajax.text.progress import progress
from nebulajax.training.folder import Asking

_VARIED = 0.8  # The least temperature for a repeated prompt, or its answers would repeat too.
_MOST_REWRITTEN = 48  # Tokens, so that a long prompt's variant costs less than its answer.


class Answer(msgspec.Struct, frozen=True, array_like=True):
    number: int  # Its prompt's place, times the samples, plus its own.
    prompt: list[int]
    tokens: list[int]
    top_ids: bytes
    top_logprobs: bytes

    @property
    def likeliest(self) -> tuple[Int[np.ndarray, "tokens top"], Float[np.ndarray, "tokens top"]]:
        ids = np.frombuffer(self.top_ids, "<i4")
        logprobs = np.frombuffer(self.top_logprobs, "<f4")
        return ids.reshape(-1, MAX_LOGPROBS), logprobs.reshape(-1, MAX_LOGPROBS)


def scan(path: Path) -> Iterator[tuple[Answer, int, int]]:
    """Each whole answer, with where it starts and ends. An interrupted run may leave a torn one."""
    with path.open("rb") as file:
        while len(head := file.read(LENGTH.size)) == LENGTH.size:
            start = file.tell()
            try:
                yield decode(file.read(LENGTH.unpack(head)[0])), start, file.tell()
            except msgspec.DecodeError:
                return


def decode(content: bytes) -> Answer:
    return msgspec.msgpack.decode(content, type=Answer)


def missing_answers(path: Path, count: int) -> list[int]:
    """It also cuts off a torn one, so that more can be added."""
    path.touch()
    ends = {answer.number: end for answer, _, end in scan(path)}
    os.truncate(path, max(ends.values(), default=0))
    return [number for number in range(count) if number not in ends]


def add_answers(
    llm: InternalLLM, path: Path, prompts: Sequence[list[int]], numbers: list[int], asking: Asking
) -> None:
    turn_ends = open_checkpoint(asking.model).eos_token_ids
    longest = max(map(len, prompts))

    async def answer(number: int) -> None:
        (place, sample) = divmod(number, asking.samples)
        seed = asking.seed << 32 | number
        prompt = prompts[place]
        temperature = asking.temperature
        if sample:
            prompt = await vary(llm, prompt, turn_ends, longest, seed)
            if prompt == prompts[place]:
                temperature = max(temperature, _VARIED)
        params = SamplingParams(
            max_tokens=asking.max_tokens, temperature=temperature, seed=seed, logprobs=MAX_LOGPROBS
        )
        (result,) = await llm.stream([prompt], params).collect()
        file.write(frame(_answer_of(number, result)))
        file.flush()
        bar.update()

    total = len(prompts) * asking.samples
    bar = progress("Answering", total=total, initial=total - len(numbers), smoothing=0)
    with bar, path.open("ab") as file:
        keep_busy(llm, map(answer, numbers))


def _answer_of(number: int, result: RequestOutput) -> Answer:
    (output,) = result.outputs
    if output.error or output.logprobs is None:
        raise EngineError(f"The target could not answer a prompt: {output.error}")
    ranked = [sorted(own.items(), key=lambda item: item[1].rank) for own in output.logprobs]
    ids = np.array([[token for token, _ in own[:MAX_LOGPROBS]] for own in ranked], "<i4")
    logprobs = np.array([[each.logprob for _, each in own[:MAX_LOGPROBS]] for own in ranked], "<f4")
    return Answer(
        number, result.prompt_token_ids, output.token_ids, ids.tobytes(), logprobs.tobytes()
    )


def rewritten_span(prompt: list[int], turn_ends: Set[int]) -> range:
    """The last two thirds of the last closed turn. It is empty in text that has no turns."""
    start, end = [0, 0, *(at for at, token in enumerate(prompt) if token in turn_ends)][-2:]
    return range(max(start + (end - start + 2) // 3, end - _MOST_REWRITTEN), end)


async def vary(llm: LLM, prompt: list[int], turn_ends: Set[int], most: int, seed: int) -> list[int]:
    """Another answer to a prompt teaches little, so the target writes its last turn's end anew."""
    span = rewritten_span(prompt, turn_ends)
    if not span:
        return prompt
    head = prompt[: span.start]
    tail = prompt[span.stop :]
    room = min(2 * len(span), most - len(head) - len(tail))
    params = SamplingParams(max_tokens=room, temperature=1, top_p=0.95, seed=seed)
    (result,) = await llm.stream([head], params).collect()
    return head + [token for token in result.outputs[0].token_ids if token not in turn_ends] + tail
