"""Gives a template each tool in a form of which it shows every name, description and choice.

Templates that print a tool's JSON take it as it is. Those with a notation of their own skip what
that lacks, such as a `$ref`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nebulajax.text.argument_types import ArgumentType
from nebulajax.text.chat.marks import Marks, places_of_marks
from nebulajax.text.chat.messages import ChatMessage, paragraphs
from nebulajax.text.chat.template import QUESTION, ChatTemplate
from nebulajax.text.json_schema import follow_reference

Json = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_TABLES = ("properties", "patternProperties", *_DEFINITIONS)
_CHOICES = ("anyOf", "oneOf")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", *_CHOICES)
_KEYWORDS = {"type", "description", "properties", "required", "nullable", "items", "enum"}
_TEXT_LIMITS = ("format", "pattern")
_NUMBER_LIMITS: tuple[str, ...] = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
)
_NUMBER_LIMITS += ("minLength", "maxLength", "minItems", "maxItems")
_MOST_INLINED = 200  # References in one tool, which could otherwise multiply without bound.


def fit_tools(template: ChatTemplate, tools: Sequence[Any]) -> list[Any]:
    """Each as given, or else simplified, or else in outline with its whole schema described."""
    fitted = list(tools)
    # Transformers also takes functions, and makes plain schemas of them.
    unfit = [at for at, tool in enumerate(tools) if isinstance(tool, Mapping)]
    for simplify in (_simplified, _outlined):
        unfit = [unfit[at] for at in _not_shown(template, [fitted[at] for at in unfit])]
        for at in unfit:
            function = simplify(dict(tools[at].get("function", tools[at])))
            fitted[at] = {"type": "function", "function": function}
    return fitted


def with_tools_in_system(
    template: ChatTemplate, messages: list[ChatMessage], tools: Sequence[Any]
) -> list[ChatMessage]:
    """For a template that has no place for them, or that looks for them there."""
    has_system = messages[0].role == "system"
    system = messages[0] if has_system else ChatMessage("system")
    if template.markup.TOOLS_IN_SYSTEM:
        listed = _as_text([tool.get("function", tool) for tool in tools])
        system = system.replace(other_fields={**system.other_fields, "tools": listed})
    else:
        example = template.markup.write_calls([{"name": "NAME", "arguments": "OBJECT"}])
        lines = ["These tools are available:", *map(_as_text, tools)]
        lines += ["To use one, write:", re.sub('"(NAME|OBJECT)"', r"\1", example)]
        system = system.replace(content=paragraphs(system.content, "\n".join(lines)))
    return [system, *(messages[1:] if has_system else messages)]


def _not_shown(template: ChatTemplate, tools: list[Json]) -> list[int]:
    """The places of those that the template refuses, or of which it loses a part."""
    if not tools:
        return []
    marks = Marks()
    marked = []
    marks_by_tool = []
    for tool in tools:
        first = len(marks.made)
        marked.append(_marked_tool(tool, marks))
        marks_by_tool.append(marks.made[first:])
    prompt = template.try_render(QUESTION, {"tools": marked})
    if prompt is None or template.try_render(QUESTION, {"tools": tools}) is None:
        if len(tools) == 1:
            return [0]
        return [at for at, tool in enumerate(tools) if _not_shown(template, [tool])]
    shown = places_of_marks(prompt).keys()
    return [at for at, needed in enumerate(marks_by_tool) if not shown >= set(needed)]


def _marked_tool(tool: Json, marks: Marks) -> Json:
    function = dict(tool.get("function", tool))
    schema = function.get("parameters")
    if isinstance(schema, dict):
        if schema.get("description") == function.get("description"):  # As pydantic repeats it.
            schema = {key: value for key, value in schema.items() if key != "description"}
        function["parameters"] = _marked_schema(schema, marks)
    function["name"] = marks.new()
    if function.get("description"):
        function["description"] = marks.new()
    return {**tool, "function": function} if "function" in tool else function


def _marked_schema(schema: Any, marks: Marks) -> Any:
    if not isinstance(schema, dict):
        return schema
    marked = _with_each_subschema(schema, lambda part: _marked_schema(part, marks))
    if isinstance(marked.get("properties"), dict):
        marked["properties"] = dict(_marked_properties(marked["properties"], marks))
    if marked.get("description"):
        marked["description"] = marks.new()
    if "const" in marked:
        marked["const"] = marks.new()
    if isinstance(values := marked.get("enum"), list) and values:
        marked["enum"] = [marks.new() if isinstance(values[0], str) else int(marks.new())]
    for keyword in marked.keys() & {*_TEXT_LIMITS, *_NUMBER_LIMITS}:
        marked[keyword] = marks.new() if keyword in _TEXT_LIMITS else int(marks.new())
    for keyword in _CHOICES:
        if isinstance(marked.get(keyword), list):
            marked[keyword] = [*marked[keyword], {"type": "string", "enum": [marks.new()]}]
    return marked


def _marked_properties(properties: Json, marks: Marks) -> Iterator[tuple[str, Any]]:
    for name, schema in properties.items():
        if name in _KEYWORDS and isinstance(schema, dict):  # A template may skip it for its name.
            yield name, {**schema, "description": schema.get("description") or marks.new()}
        else:
            yield marks.new(), schema


def _simplified(function: Json) -> Json:
    """With references written out, plain optional values, and limits in the descriptions."""
    root = function.get("parameters") or {"type": "object", "properties": {}}
    inlined = 0

    def simplify(schema: Any, within: tuple[int, ...] = ()) -> Any:
        nonlocal inlined
        if not isinstance(schema, dict):
            return schema
        schema = _without_null(schema)
        target = follow_reference(schema, root)
        if isinstance(target, dict):
            inlined += 1
            if id(target) in within or inlined > _MOST_INLINED:
                raise RecursionError
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            return simplify({**target, **rest}, (*within, id(target)))
        plain = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
        if isinstance(plain.get("const"), str):
            plain = {"type": "string", "enum": [plain.pop("const")], **plain}
        limits = [key for key in plain if key in (*_TEXT_LIMITS, *_NUMBER_LIMITS)]
        if described := ", ".join(f"{key}: {plain.pop(key)}" for key in limits):
            plain["description"] = f"{plain.get('description') or ''} ({described})".lstrip()
        return _with_each_subschema(plain, lambda part: simplify(part, within))

    try:
        schema = simplify(root)
    except RecursionError:
        schema = root
    return {**function, "description": function.get("description") or "", "parameters": schema}


def _without_null(schema: Json) -> Json:
    """A choice of one type or null becomes that type, marked `nullable`."""
    if isinstance(types := schema.get("type"), list) and len(types) == 2 and "null" in types:
        return {**schema, "type": types[1 - types.index("null")], "nullable": True}
    for keyword in ("allOf", *_CHOICES):
        choices = schema.get(keyword)
        if isinstance(choices, list):
            others = [choice for choice in choices if choice != {"type": "null"}]
            if len(others) == 1 and isinstance(others[0], dict):
                rest = {key: value for key, value in schema.items() if key != keyword}
                return {**others[0], **rest, **({"nullable": True} if choices[1:] else {})}
    return schema


def _outlined(function: Json) -> Json:
    """Any template shows a description, so the schema goes there, beside a list of its keys."""
    schema = function.get("parameters") or {}
    arguments = ArgumentType.of_tool(schema)
    properties = {
        key: {"type": min(arguments.of_key(key).named - {"null"}, default="object")}
        for key in arguments.keys
    }
    required = schema.get("required") if isinstance(schema, dict) else None
    outline = {"type": "object", "properties": properties}
    outline |= {"required": required} if isinstance(required, list) else {}
    description = f"{function.get('description') or ''} Its arguments follow this JSON schema:"
    return {
        "name": function.get("name"),
        "description": f"{description.strip()} {_as_text(schema)}",
        "parameters": outline,
    }


def _with_each_subschema(schema: Json, change: Any) -> Json:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _TABLES and isinstance(value, dict):
            changed[keyword] = {name: change(part) for name, part in value.items()}
        elif keyword in _SUBSCHEMAS:
            changed[keyword] = (
                list(map(change, value)) if isinstance(value, list) else change(value)
            )
    return changed


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
