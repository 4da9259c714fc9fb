"""Restates a JSON schema in the keywords that llguidance enforces, without letting more through."""

import collections
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}  # Any other is only a note, as the standard has it.
_NOTES = {"title", "description", "examples", "default", "$comment", "x-guidance"}
_NOTES |= {"discriminator"}
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_CHOICES = ("anyOf", "oneOf")
_PARTS = ("allOf", *_CHOICES)
_VALUES = ("items", "prefixItems", "additionalItems", "additionalProperties")
_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_ON_OTHER_KEYS |= {"propertyNames", "minProperties", "const", "enum"}
# zod spells out an email, a duration and a host name once more, in a way that llguidance lacks.
_ZODS_PATTERNS = (r"^(?!\.)(?!.*\.\.)", r"^P(?:(\d+W)|(?!.*W)", "^(?=.{1,253}")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def restated(root: Schema) -> Any:
    """A model invents keys where it may, so an object that lists its keys gets no others."""
    return _Restater(root).visit(root)


class _Restater:
    def __init__(self, root: Schema) -> None:
        self._root = root
        # These are only parts of some object, which is closed as a whole, where they meet.
        self._parts: set[int] = set()
        self._tagged_unions: set[int] = set()
        self._tags = collections.defaultdict[int, list[str]](list)  # Each choice must have its own.
        for node in _walk(root):
            if "oneOf" in node and "anyOf" not in node:
                self._find_tag(node)
            if id(node) not in self._parts and (parts := self._parts_of(node)):
                self._parts |= set(map(id, parts))
                self._leave_open_where_they_overlap([node, *parts])

    def _leave_open_where_they_overlap(self, whole: list[Schema]) -> None:
        """Each would shut out the keys of the others."""
        described = collections.defaultdict[str | None, list[Any]](list)
        for part in whole:
            for name, value in [*(part.get("properties") or {}).items(), (None, part.get("items"))]:
                described[name] += [value] * isinstance(value, dict)
        pending = [value for values in described.values() if len(values) > 1 for value in values]
        while pending:
            fresh = [each for each in _walk(pending.pop()) if id(each) not in self._parts]
            self._parts |= set(map(id, fresh))
            pending += map(self._target, fresh)

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.visit, node))
        if not isinstance(node, dict):
            return node
        if node.get("not") in ({}, True):
            return False
        own = {name: value for name, value in node.items() if name not in _NOTES}
        for name in own.keys() & _MAPS:
            if isinstance(own[name], dict):
                own[name] = {key: self.visit(each) for key, each in own[name].items()}
        for name in own.keys() & {*_PARTS, *_VALUES}:
            own[name] = self.visit(own[name])
        if id(node) in self._tagged_unions:
            own["anyOf"] = own.pop("oneOf")
        if tags := self._tags.get(id(node)):
            own["required"] = list(dict.fromkeys([*own.get("required", ()), *tags]))
        if isinstance(own.get("anyOf"), list):  # As pydantic's Decimal has, beside a number.
            own["anyOf"] = [each for each in own["anyOf"] if not _looks_around(each)] or own[
                "anyOf"
            ]
        if own.get("format") not in tuple(_FORMATS):
            own.pop("format", None)
        elif str(own.get("pattern")).startswith(_ZODS_PATTERNS):
            del own["pattern"]
        if own.get("uniqueItems") is False:
            del own["uniqueItems"]
        if "propertyNames" in own:
            self._restate_names(own)
        if id(node) not in self._parts:
            self._close(node, own)
        return own

    def _close(self, node: Schema, own: Schema) -> None:
        whole = [node, *self._parts_of(node)]
        names = [name for each in whole for name in each.get("properties") or ()]
        is_listed = any("properties" in each for each in whole)
        if is_listed and all(_ON_OTHER_KEYS.isdisjoint(each) for each in whole):
            names += [name for each in whole for name in each.get("required") or ()]
            own["properties"] = dict.fromkeys(names, True) | own.get("properties", {})
            own["additionalProperties"] = False

    def _restate_names(self, own: Schema) -> None:
        """What cannot be restated stays, for llguidance to refuse by name."""
        names = self._target(own["propertyNames"]) or own["propertyNames"]
        rules = {} if names is True else self.visit(names)
        if not isinstance(rules, dict) or rules.pop("type", "string") != "string":
            return
        values = own.get("additionalProperties", True)
        if rules and ("properties" in own or "patternProperties" in own):
            return
        if rules.keys() == {"enum"}:
            own |= {"properties": dict.fromkeys(rules["enum"], values)}
        elif rules.keys() == {"pattern"}:
            own |= {"patternProperties": {rules["pattern"]: values}}
        elif rules:
            return
        own["additionalProperties"] = False if rules else values
        del own["propertyNames"]

    def _parts_of(self, node: Schema) -> list[Schema]:
        """The other schemas that describe the same value, if several do at once."""
        count = sum(name in node for name in ("properties", "required", "$ref", *_CHOICES))
        if count + len(node.get("allOf") or ()) < 2:
            return []
        found = {id(node): node}
        pending = [node]
        while pending:
            each = pending.pop(0)
            for part in [self._target(each), *(p for name in _PARTS for p in each.get(name) or ())]:
                if isinstance(part, dict) and id(part) not in found:
                    found[id(part)] = part
                    pending.append(part)
        return list(found.values())[1:]

    def _target(self, node: Any) -> Any:
        return follow_reference(node, self._root)

    def _find_tag(self, union: Schema) -> None:
        """Notes a `oneOf` whose choices a key with fixed values tells apart.

        pydantic does not require a tag that has a default, and llguidance then sees an overlap.
        """
        objects = self._choices_of(union)
        tables = [self._fixed_values(choice) for choice in objects]
        for key in tables[0] if tables else ():
            values = [repr(value) for table in tables for value in table.get(key, ())]
            if all(key in table for table in tables) and len(set(values)) == len(values):
                self._tagged_unions.add(id(union))
                for choice in objects:
                    self._tags[id(choice)].append(key)
                return

    def _choices_of(self, union: Schema) -> list[Any]:
        """With those of any union among them in its place."""
        seen = set()
        choices = []
        pending = [union]
        for node in pending:
            target = self._target(node) or node
            if id(target) not in seen:
                seen.add(id(target))
                inner = target.get("oneOf") if isinstance(target, dict) else None
                if isinstance(inner, list):
                    pending += inner
                else:
                    choices.append(target)
        return choices

    def _fixed_values(self, node: Any) -> dict[str, list[Any]]:
        """Of each key of an object that has only a few."""
        if not isinstance(node, dict) or node.get("type") != "object":
            return {}
        values = {}
        for key, rules in (node.get("properties") or {}).items():
            rules = self._target(rules) or rules
            if isinstance(rules, dict):
                values[key] = [rules["const"]] if "const" in rules else rules.get("enum")
        return {key: listed for key, listed in values.items() if listed}


def follow_reference(node: Any, root: Any) -> Any:
    """What its `$ref` points at, if it has one into `root`."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target = root
    for step in reference.split("/")[1:]:
        key = urllib.parse.unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(place): item for place, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _walk(node: Any) -> Iterator[Schema]:
    if isinstance(node, list):
        for each in node:
            yield from _walk(each)
    elif isinstance(node, dict):
        yield node
        for name in (*_PARTS, *_VALUES):
            yield from _walk(node.get(name))
        for name in _MAPS:
            yield from _walk(list(node[name].values()) if isinstance(node.get(name), dict) else [])


def _looks_around(node: Any) -> bool:
    return isinstance(node, dict) and bool(_LOOKAROUND.search(str(node.get("pattern", ""))))
