"""Reduces the many kinds of block in Anthropic's messages to a few."""

from typing import Any

from nebulajax.engine.fields import Json
from nebulajax.errors import RequestError
from nebulajax.text.chat.messages import UNSEEN

_PLAIN = ("text", "image", "thinking", "tool_use")
_HOSTED = ("tool_search", "web_search", "web_fetch", "code_execution", "advisor")
_MEDIA = ("document", "container_upload")


class PlainBlocks:
    """It leaves whatever is malformed as it is, to be refused with its place in the body."""

    def __init__(self, turns: Any, tools: Any) -> None:
        self.passed_over: list[str] = []  # What was left out, by names for the reply's header.
        self._added_tools: list[Any] = []
        self._removed_names: list[Any] = []
        self.turns = self._plain_turns(turns) if isinstance(turns, list) else turns
        self.tools = self._current_tools(tools) if isinstance(tools, list) else tools

    def _plain_turns(self, turns: list[Any]) -> list[Any]:
        roles = [turn.get("role") if isinstance(turn, dict) else None for turn in turns]
        answered = max((at for at, role in enumerate(roles) if role == "assistant"), default=-1)
        plain = []
        for at, turn in enumerate(turns):
            if roles[at] and isinstance(turn.get("content"), list) and turn["content"]:
                is_new = at > answered and roles[at] == "user"
                if blocks := self._plain_blocks(turn["content"], is_new=is_new):
                    plain.append(turn | {"content": blocks})
            else:
                plain.append(turn)
        return plain

    def _current_tools(self, tools: list[Any]) -> list[Any]:
        """A later definition replaces an earlier one. All are shown, so none needs a search."""
        by_name: dict[str, Any] = {}
        for at, tool in enumerate([*tools, *self._added_tools]):
            fields = tool if isinstance(tool, dict) else {}
            is_built_in = "input_schema" not in fields and fields.get("type", "custom") != "custom"
            is_hosted = is_built_in and str(fields["type"]).startswith(_HOSTED)
            if is_built_in and at < len(tools) and not (is_hosted and tools[1:]):
                # A request with only a search wants its results, which the model would make up.
                message = f"The tool {fields['type']!s:.60} is not implemented; leave it out."
                raise RequestError(message, "tools")
            if is_built_in:
                self.passed_over.append(f"tools.{fields['type']}")
            elif not fields or fields.get("name") not in self._removed_names:
                by_name[repr(fields.get("name", at))] = tool
        return list(by_name.values())

    def _plain_blocks(self, blocks: list[Any], *, is_new: bool) -> list[Any]:
        """`is_new` for what the user has just sent, where what we cannot read is refused."""
        plain = []
        for block in blocks:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result" and isinstance(block.get("content"), list):
                plain.append(
                    block | {"content": self._plain_blocks(block["content"], is_new=False)}
                )
            elif not isinstance(kind, str) or kind in (*_PLAIN, "tool_result"):
                plain.append(block)
            elif text := self._text_of(block):
                plain.append({"type": "text", "text": text})
            elif is_new and kind != "redacted_thinking":
                plain.append(block)
            elif kind in _MEDIA:
                plain.append({"type": "text", "text": UNSEEN})
            else:  # The record of a hosted tool, or what only its maker could read.
                self.passed_over.append(f"messages.{kind}")
        return plain

    def _text_of(self, block: Json) -> str:
        """What a block of another kind has to tell the model, if anything."""
        match block:
            case {"type": "tool_reference", "tool_name": name}:
                return f"The tool {name} is available."
            case {"type": "tool_addition", "tool": dict(tool)}:
                definition = tool.get("definition")
                if isinstance(definition, dict):
                    self._added_tools.append(definition)
                    tool = definition
                name = tool.get("name") or tool.get("server_name")
                self._removed_names = [other for other in self._removed_names if other != name]
                return f"The tool {name} is available."
            case {"type": "tool_removal", "tool": dict(tool)}:
                self._removed_names.append(name := tool.get("name") or tool.get("server_name"))
                return f"The tool {name} is no longer available."
            case {"type": "compaction"}:
                changes = block.get("tool_changes")
                return self._joined([block.get("content"), changes])
            case {"type": "search_result"}:
                return self._joined([block.get(name) for name in ("title", "source", "content")])
            case {"type": "document", "source": {"type": "text" | "content"} as source}:
                body = source.get("data") or source.get("content")
                return self._joined([block.get("title"), block.get("context"), body])
        return ""

    def _joined(self, parts: list[Any]) -> str:
        """Each is text, a list of blocks, or absent."""
        texts = []
        for part in parts:
            blocks = self._plain_blocks(part, is_new=False) if isinstance(part, list) else []
            texts += [part, *(_text_in(block) for block in blocks if isinstance(block, dict))]
        return "\n".join(text for text in texts if isinstance(text, str) and text)


def _text_in(block: Json) -> Any:
    return UNSEEN if block.get("type") == "image" else block.get("text")
