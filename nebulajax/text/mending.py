"""Rewrites the turns that a chat template would refuse or lose. Those that it takes stay as given.

Agents send conversations that their own models take, such as two system turns in a row. What a
template takes is found by trying it on small ones.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from nebulajax.text.markups import Markup

Turns = list[dict[str, Any]]

_MARK = "a_mark_to_find"
_JOINED = ("tool_calls", "reasoning_content")  # What a turn brings to the one that it joins.


def _said(role: str, content: str = "Hi", **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def _calls(names: str, result: str = _MARK, argument: str = "home") -> Turns:
    """One for each letter, and then their results. Mistral needs ids of nine characters."""
    calls = [
        {"id": e * 9, "type": "function", "function": {"name": e, "arguments": {"at": argument}}}
        for e in names
    ]
    results = [_said("tool", tool_call_id=each["id"]) for each in calls]
    results[-1]["content"] = result
    return [_said("user"), _said("assistant", "", tool_calls=calls), *results]


_SYSTEM = _said("system", _MARK)
_PROBES: dict[str, Turns] = {
    "user": [_said("user", _MARK)],
    "system": [_SYSTEM, _said("user")],
    "second system": [_SYSTEM, _SYSTEM, _said("user")],
    "later system": [_SYSTEM, _said("user"), _said("assistant"), _SYSTEM, _said("user")],
    "result": _calls("f"),
    "two calls": _calls("fg", argument=_MARK),
    "user after result": [*_calls("f", "Hi"), _said("user", _MARK)],
    "same role": [_said("user"), _said("user", _MARK)],
}


def _tool(name: str, **more: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
    return {"type": "function", "function": {"name": name, **more, "parameters": schema}}


class Template:
    def __init__(
        self, text: str, markup: Markup, render: Callable[..., str], *, has_tools: bool
    ) -> None:
        self.text, self.markup, self._render = text, markup, render
        self._tools = [_tool(each, description="Looks") for each in "fg"] if has_tools else None
        self._shows = functools.cache(self._try)

    def takes(self, probe: str) -> bool:
        """Of one that refuses even the plainest probe, nothing is known."""
        return self._shows(probe) or not self._shows("user")

    def _try(self, probe: str) -> bool:
        is_bare = probe == "bare tool"
        turns, tools = (
            ([_said("user")], [_tool(_MARK)]) if is_bare else (_PROBES[probe], self._tools)
        )
        try:
            return self._render(turns, tools=tools).count(_MARK) >= str([turns, tools]).count(_MARK)
        except Exception:  # A template may raise anything.
            return False


def mended(template: Template, turns: Turns, tools: Any) -> tuple[Turns, Any]:
    markup = template.markup
    if "tool_calls" not in template.text:
        turns = [_with_calls_as_text(turn, markup) for turn in turns]
    if tools and (markup.TOOLS_IN_SYSTEM or "tools" not in template.text):
        turns = _with_tools_in_system(turns, tools, markup)
    elif tools and not template.takes("bare tool"):
        tools = [*map(_described, tools)]
    has_several = any(len(each.get("tool_calls", ())) > 1 for each in turns)
    if has_several and template.takes("result") and not template.takes("two calls"):
        turns = _one_call_at_a_time(turns)
    kept, contents = Turns(), list[list[str]]()
    for turn in turns:
        turn = turn if _takes_role(template, turn, kept) else _as_users(turn)
        if kept and _joins(template, kept[-1], turn):
            kept[-1] = kept[-1] | {name: turn[name] for name in _JOINED if name in turn}
            contents[-1].append(turn["content"])
        else:
            kept.append(turn)
            contents.append([turn["content"]])
    joined = ["\n\n".join(filter(None, each)) for each in contents]
    return [turn | {"content": own} for turn, own in zip(kept, joined, strict=True)], tools


def _takes_role(template: Template, turn: dict[str, Any], before: Turns) -> bool:
    if turn["role"] == "system":
        # Moved to the front, a later one would spoil the prefix cache.
        is_leading = not before or (before[-1]["role"] == before[0]["role"] == "system")
        return template.takes("system" if is_leading else "later system")
    return turn["role"] != "tool" or template.takes("result")


def _joins(template: Template, first: dict[str, Any], second: dict[str, Any]) -> bool:
    match first["role"], second["role"]:
        case "system", "system":
            return not template.takes("second system")
        case "tool", "user":
            return not template.takes("user after result")
        case ("user", "user") | ("assistant", "assistant"):
            return "tool_calls" not in first and not template.takes("same role")
    return False


def _as_users(turn: dict[str, Any]) -> dict[str, Any]:
    form = "<tool_response>\n{}\n</tool_response>" if turn["role"] == "tool" else "{}"
    return _said("user", form.format(turn["content"]))


def _described(tool: Any) -> Any:
    own = isinstance(tool, dict) and tool.get("function")
    return tool | {"function": own | {"description": own.get("description") or ""}} if own else tool


def _one_call_at_a_time(turns: Turns) -> Turns:
    """Each is followed by its own result, or else by the next."""
    apart: Turns = []
    rest = turns[::-1]
    while rest:
        if len(calls := (turn := rest.pop()).get("tool_calls", ())) < 2:
            apart.append(turn)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        places = {str(call.get("id")): at for at, call in enumerate(calls)}
        results.sort(key=lambda each: places.get(str(each.get("tool_call_id")), len(calls)))
        for at, call in enumerate(calls):
            apart += [(_said("assistant", "") if at else turn) | {"tool_calls": [call]}]
            apart += results[at : at + 1]
        apart += results[len(calls) :]
    return apart


def _with_calls_as_text(turn: dict[str, Any], markup: Markup) -> dict[str, Any]:
    if not (calls := [each["function"] for each in turn.get("tool_calls", ())]):
        return turn
    content = "\n".join(filter(None, [turn["content"], markup.write_calls(calls)]))
    return {name: turn[name] for name in turn if name != "tool_calls"} | {"content": content}


def _with_tools_in_system(turns: Turns, tools: Any, markup: Markup) -> Turns:
    has_system = turns[0]["role"] == "system"
    system = dict(turns[0]) if has_system else _said("system", "")
    if markup.TOOLS_IN_SYSTEM:
        system["tools"] = json.dumps([e.get("function", e) for e in tools], ensure_ascii=False)
    else:
        example = markup.write_calls([{"name": "NAME", "arguments": "OBJECT"}])
        lines = ["These tools are available:", *(json.dumps(e, ensure_ascii=False) for e in tools)]
        lines += ["To use one, write:", re.sub('"(NAME|OBJECT)"', r"\1", example)]
        system["content"] = "\n\n".join([system["content"]] * has_system + ["\n".join(lines)])
    return [system, *turns[has_system:]]
