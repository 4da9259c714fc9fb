"""Random histories as clients and our own parser produce them. Each part is a word of its own."""

import itertools
import json
import random

from nebulajax.text.markups import Harmony


class History:
    """`needed` are the words that must reach the prompt, and `in_order` those that keep theirs."""

    def __init__(self, seed, markup):
        self._random, self._markup, self._count = random.Random(seed), markup, itertools.count()
        self.needed, self.in_order, self.messages = [], [], []
        self.tools = [self._tool() for _ in range(self._random.choice([0, 1, 1, 3]))]
        self._open_reasoning = []
        for _ in range(self._random.choice([0, 1, 1, 2])):
            self._system()
        steps = [self._user] * 3 + [self._calls] * 4 + [self._answer] * 2
        steps += [self._system, self._stray_result]
        for step in [self._user] * self._chance(0.8) + self._random.choices(steps, k=seed % 7 + 1):
            step()
        self.needed += self._open_reasoning

    def _chance(self, probability):
        return self._random.random() < probability

    def _word(self, kind, *, is_needed=True, is_ordered=False):
        word = f"{kind}x{next(self._count)}x"
        self.needed += [word] * is_needed
        self.in_order += [word] * is_ordered
        return word

    def _text(self, kind):
        text = self._word(kind, is_ordered=kind != "system")
        return [{"type": "text", "text": text}] if self._chance(0.2) else text

    def _add(self, role, content, **more):
        if role not in ("tool", "system", "developer") and "tool_calls" not in more:
            self._open_reasoning = []  # The turn is finished, and a template may drop it.
        self.messages.append({"role": role, "content": content, **more})

    def _system(self):
        self._add(self._random.choice(["system", "developer"]), self._text("system"))

    def _user(self):
        self._add("user", self._text("user"))

    def _reasoning(self):
        field = self._random.choice(["reasoning_content", "reasoning"])
        return {field: self._word("thought", is_needed=False)} if self._chance(0.4) else {}

    def _answer(self):
        markup, kind = self._markup, self._random.random()
        if kind < 0.15:  # It ran out of tokens while it reasoned.
            content = self._random.choice([None, "", "\n"])
        elif kind < 0.3 and not isinstance(markup, Harmony):
            tags = self._random.sample(markup.reasoning_tags, self._random.choice([1, 2]))
            content = self._word("said") + "".join(f" {tag} {self._word('said')}" for tag in tags)
        else:
            content = self._text("said")
        self._add("assistant", content, **self._reasoning())

    def _calls(self):
        silence = self._random.choice([None, "", "\n\n"])
        content = self._text("said") if self._chance(0.5) else silence
        calls = [self._call() for _ in range(self._random.choice([1, 1, 2, 3]))]
        reasoning = self._reasoning()
        self._add("assistant", content, tool_calls=calls, **reasoning)
        self._open_reasoning += reasoning.values()
        for call in self._random.sample(calls, len(calls)):
            if self._chance(0.85):
                result = self._word("result") if self._chance(0.9) else ""
                self._add("tool", result, tool_call_id=call["id"])

    def _call(self):
        kind = self._random.random()
        if kind < 0.1:
            arguments = self._random.choice(["", "{}"])
        elif kind < 0.25:
            arguments = '{"cut": "' + self._word("value")
        else:
            nested = {self._word("key"): [self._word("value"), 1, None]}
            arguments = json.dumps({self._word("key"): self._word("value"), "deep": nested})
        number = next(self._count)
        call_id = self._random.choice([f"call_abc{number}", f"{number:09}", f"toolu_01-{number}"])
        function = {"name": self._word("name"), "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _stray_result(self):
        self._add("tool", self._word("result"), tool_call_id="dropped_by_the_client")

    def _tool(self):
        function, definitions = {"name": self._word("tool")}, {}
        if self._chance(0.8):
            function["description"] = self._word("about")
        if self._chance(0.9):
            function["parameters"] = self._object(definitions, depth=0)
            function["parameters"] |= {"$defs": definitions} if definitions else {}
        return {"type": "function", "function": function}

    def _object(self, definitions, depth):
        count = self._random.choice([1, 2, 3])
        properties = {self._word("field"): self._schema(definitions, depth) for _ in range(count)}
        if self._chance(0.15):
            name = self._random.choice(["type", "description", "items"])
            properties[name] = {"type": "string", "description": self._word("about")}
        return {"type": "object", "properties": properties, "required": [*properties][:1]}

    def _schema(self, definitions, depth):
        kind = self._random.randrange(6 if depth > 1 else 10)
        if kind < 2:
            schema = {"type": self._random.choice(["string", "integer", ["string", "null"]])}
            schema |= {"pattern": self._word("limit")} if self._chance(0.2) else {}
        elif kind == 2:
            schema = {"type": "string", "enum": [self._word("choice"), "other"], "default": "other"}
        elif kind == 3:
            number = 55_000 + next(self._count)
            self.needed.append(str(number))
            schema = {"type": "integer", "enum": [number, 2], "default": 2}
        elif kind == 4:
            schema = {"const": self._word("choice")}
        elif kind == 5:
            schema = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
        elif kind == 6:
            schema = {"type": "array", "items": self._schema(definitions, depth + 1)}
        elif kind == 7:
            schema = {"oneOf": [self._object(definitions, depth + 1) for _ in range(2)]}
        else:
            name = f"Model{next(self._count)}"
            schema = {"$ref": f"#/$defs/{name}"}
            definitions[name] = self._object(definitions, depth + 1)
            if self._chance(0.2):
                definitions[name]["properties"]["next"] = dict(schema)
        return schema | ({"description": self._word("about")} if self._chance(0.3) else {})

    def faults_in(self, prompt):
        lost = [word for word in self.needed if word not in prompt]
        places = [prompt.find(word) for word in self.in_order]
        return lost or ["the order"] * (places != sorted(places))
