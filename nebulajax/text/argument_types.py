"""The JSON types that a tool's schema allows for a value, however the schema spells them."""

from collections.abc import Iterable
from typing import Any

from nebulajax.text.json_schema import follow_reference

_ALL = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_OTHER_NAMES = {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "double": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_OF_VALUES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


class ArgumentType:
    """Of one value. `schemas` may each describe it, and their references point into `root`."""

    def __init__(self, schemas: Iterable[Any] = (), root: Any = None) -> None:
        self._root = root
        self._schemas = _with_their_parts(schemas, root)
        self.named = frozenset(name for schema in self._schemas for name in _types_of(schema))
        is_anything = self.named <= {"null"} or any(map(_has_a_free_choice, self._schemas))
        self._allowed = _ALL if is_anything else self.named

    @classmethod
    def of_tool(cls, parameters: Any) -> "ArgumentType":
        return cls([parameters], parameters)

    def allows(self, name: str) -> bool:
        return name in self._allowed or (name == "integer" and "number" in self._allowed)

    @property
    def is_only_text(self) -> bool:
        return self._allowed == {"string"}

    @property
    def keys(self) -> list[str]:
        """The properties that it lists, in order."""
        return list(dict.fromkeys(key for table in self._tables("properties") for key in table))

    def of_key(self, key: str) -> "ArgumentType":
        listed = [table[key] for table in self._tables("properties") if key in table]
        if listed:
            return ArgumentType(listed, self._root)
        patterned = [part for table in self._tables("patternProperties") for part in table.values()]
        return ArgumentType([*patterned, *self._tables("additionalProperties")], self._root)

    def of_item(self, index: int) -> "ArgumentType":
        tuples = [schema.get(name) for schema in self._schemas for name in ("prefixItems", "items")]
        placed = [parts[index] for parts in tuples if isinstance(parts, list) and parts[index:]]
        return ArgumentType(placed or self._tables("items"), self._root)

    def _tables(self, keyword: str) -> list[dict[str, Any]]:
        found = [schema.get(keyword) for schema in self._schemas]
        return [table for table in found if isinstance(table, dict)]


def _with_their_parts(schemas: Iterable[Any], root: Any) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    pending = list(schemas)
    for schema in pending:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending.append(follow_reference(schema, root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _listed(schema, keyword)
    return list(found.values())


def _types_of(schema: dict[str, Any]) -> set[str]:
    """Those that it names or implies by itself."""
    spellings = [str(name).lower() for name in _listed(schema, "type") or [schema.get("type")]]
    types = {_OTHER_NAMES.get(name, name) for name in spellings} & _ALL
    if not types:
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        types = {_OF_VALUES[type(value)] for value in values}
        if "properties" in schema:
            types.add("object")
        if "items" in schema:
            types.add("array")
    if schema.get("nullable") is True:
        types.add("null")
    return types


def _has_a_free_choice(schema: dict[str, Any]) -> bool:
    return any(choice in ({}, True) for choice in _listed(schema, "anyOf"))


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    values = schema.get(keyword)
    return values if isinstance(values, list) else []
