"""Shortens a long conversation, keeping each kind of step after each kind that it followed."""

from collections.abc import Hashable

from nebulajax.text.chat.messages import MISTRAL_ID_LENGTH, ChatMessage

Step = list[ChatMessage]  # A message, with any results after it.


def without_repeats(messages: list[ChatMessage]) -> list[ChatMessage]:
    """It leaves out each stretch that has nothing new, and that ends as it began."""
    kept: list[Step] = []
    shapes: list[Hashable] = []
    seen_pairs: set[Hashable] = set()
    last_new = 0
    for step in _steps_of(messages):
        shape = _shape_of(step)
        pair = (shapes[-1] if shapes else None, shape)
        if pair not in seen_pairs:
            seen_pairs.add(pair)
            last_new = len(kept)
        elif shape in shapes[last_new:]:
            start = shapes.index(shape, last_new)
            del kept[start:], shapes[start:]
        kept.append(step)
        shapes.append(shape)
    return [message for step in kept for message in step]


def _steps_of(messages: list[ChatMessage]) -> list[Step]:
    steps: list[Step] = []
    for message in messages:
        if message.role == "tool" and steps:
            steps[-1].append(message)
        else:
            steps.append([message])
    return steps


def _shape_of(step: Step) -> Hashable:
    """What usually decides whether a template takes it."""
    message, *results = step
    may_have_a_tag = "<" in message.content
    texts = (bool(message.content), bool(message.reasoning), may_have_a_tag)
    calls = frozenset(
        (type(call.arguments), len(str(call.id)) == MISTRAL_ID_LENGTH) for call in message.calls
    )
    none_one_or_several_calls = min(len(message.calls), 2)
    surplus_results = len(results) - len(message.calls)
    return message.role, message.is_open, texts, calls, none_one_or_several_calls, surplus_results
