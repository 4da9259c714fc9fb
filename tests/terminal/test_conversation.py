import asyncio
import signal

import pytest

from nebulajax import RequestError
from nebulajax.terminal.conversation import Conversation
from nebulajax.terminal.views import PipeView


class Scripted:
    name = "scripted"

    def __init__(self, *steps):
        self.steps = steps
        self.asked = []

    async def chunks(self, fields):
        self.asked.append(fields["messages"])
        for count, step in enumerate(self.steps, 1):
            if callable(step):
                await step()
            details = {"accepted_prediction_tokens": 2 * count}
            usage = {"completion_tokens": 3 * count, "completion_tokens_details": details}
            reason = "stop" if count == len(self.steps) else None
            yield {"choices": [{"delta": step, "finish_reason": reason}], "usage": usage}


def test_a_pipe_gets_the_answer_alone_and_the_next_turn_has_no_reasoning(capsys):
    model = Scripted({"reasoning": "Hm."}, {"content": "Yes"}, {"content": "."})
    conversation = Conversation(model, PipeView(), "Be brief.", {})
    conversation.ask("Is it?")
    out, errors = capsys.readouterr()
    assert (
        out == "Yes.\n" and errors.startswith("Hm.\n9 tokens, ") and "3.0 tokens a round" in errors
    )
    conversation.ask("Sure?")
    assert [turn["content"] for turn in model.asked[1]] == ["Be brief.", "Is it?", "Yes.", "Sure?"]


@pytest.fixture
def interruptible():
    """A job that a shell runs in the background would ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_stopped_reply_is_kept_and_a_refused_turn_is_not(capsys, interruptible):
    async def interrupt():
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(60)

    async def refuse():
        raise RequestError("Too long.")

    conversation = Conversation(Scripted({"content": "Half"}, interrupt), PipeView(), None, {})
    with pytest.raises(KeyboardInterrupt):
        conversation.ask("First")
    conversation.model = Scripted(refuse)
    with pytest.raises(RequestError):
        conversation.ask("Second")
    assert [turn["content"] for turn in conversation.turns] == ["First", "Half"]
    assert capsys.readouterr().err.endswith("stopped\n")
