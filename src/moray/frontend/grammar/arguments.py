"""Rules that hold a call's arguments to a JSON schema when they are written as XML or as Python.

llguidance knows only JSON. So arrays, objects and strings are spelled out here, in both JSON's and Python's spelling,
as the models' own templates write them. Numbers, and schemas with rarer keywords, are left to llguidance.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from moray.errors import RequestError
from moray.frontend.formats.calls.form import ParameterForm
from moray.frontend.formats.calls.value_type import ValueType, target_of
from moray.frontend.formats.calls.xml_call import QWEN_PARAMETER
from moray.frontend.grammar.rule_set import (
    ANY_TEXT,
    FORMATS,
    RuleSet,
    either,
    literal,
    one_of,
    regex,
    rewrite_schema,
    text_without,
)
from moray.frontend.grammar.schema_checks import Json

KEYWORDS: dict[str, set[str]] = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
    "boolean": set(),
    "null": set(),
}
KEYWORDS["integer"] = KEYWORDS["number"]
RARE_KEYWORDS = {
    "not", "if", "prefixItems", "additionalItems", "contains", "unevaluatedItems", "patternProperties", "propertyNames",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
}  # fmt: skip
COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
CONSTRAINTS = RARE_KEYWORDS.union(COMBINING, *KEYWORDS.values())
CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
MOST_NESTED_UNIONS = 32

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": "[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}
PYTHON_CHARACTER = r"""/[^'\\\x00-\x1f]|\\['"\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-ce-f][0-9a-f]{3}/"""
FIRST_CHARACTERS = {"array": r"\[(", "object": "{", "number": r"\-+.0-9", "integer": r"\-+.0-9"}
Member = Callable[[str, Any], str]


class ArgumentRules:
    """Of one tool."""

    def __init__(self, rules: RuleSet, schema: Json, *, strict: bool) -> None:
        self._rules = rules
        self._root = schema
        self._strict = strict
        self._names: dict[int, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def xml(self, form: ParameterForm = QWEN_PARAMETER, tokens: Mapping[str, str] = {}) -> str:
        """`tokens` names each marker's token. A tag that is text shares a terminal with its key or its string."""
        if form.type_tags:
            return self._typed_xml(form, form.type_tags, tokens)
        tags = (form.before_key, form.after_key, form.after_value)
        are_tokens = form.before_key in tokens
        before, after, end = (
            " ".join(tokens.get(char) or literal(char) for char in tag) if are_tokens else literal(tag) for tag in tags
        )

        def member(key: str, schema: Any) -> str:
            if are_tokens:
                return self._rules.rule(f"{before} {key} {after} {self._xml_value(schema, form, '')} {end}")
            return self._rules.rule(f"{key} {self._xml_value(schema, form, end)}")

        def spell(keys: str) -> str:
            return f"({keys})" if are_tokens else f"{before} ({keys}) {after}"

        return self._arguments(member, spell, separator="")

    def _typed_xml(self, form: ParameterForm, type_tags: tuple[str, str], tokens: Mapping[str, str]) -> str:
        """No text holds a marker, and a value's tag gives its type, so a string may be anything."""
        (token,) = (char for char in form.before_key if char in tokens)
        opening, before_key = map(literal, form.before_key.split(token))
        end, closing = map(literal, form.after_value.split(token))
        before_string, before_other = map(literal, type_tags)

        def member(key: str, schema: Any) -> str:
            texts, others = self._strings_and_others(schema)
            values = [self._rules.terminal(f"{before_string} {either(texts)} {end}")] if texts else []
            values += [f"{before_other} {other} {end}" for other in others]
            return self._rules.rule(f"{opening} {tokens[token]} {key} {self._either(values)} {tokens[token]} {closing}")

        arguments = self._arguments(member, lambda keys: f"{before_key} ({keys}) {literal(form.after_key)}", "")
        return self._rules.rule(f'{arguments} "\\n"?')  # a call without any has an empty line

    def _strings_and_others(self, schema: Any) -> tuple[list[str], list[str]]:
        """Regexes for the strings that it allows, as they stand bare, and rules for its other values."""
        branches = self._branches(schema)
        if branches is None and "string" not in ValueType([schema], self._root).kinds:
            return [], [self._value(schema)]
        if branches is None:
            self._pass_over(schema)
            branches = [{"type": "string"}]
        texts, others, words, literals = [], [], [], []
        for branch in branches:
            if isinstance(branch.get("const"), str):
                words.append(branch["const"])
            elif "const" in branch:
                literals += _spellings(branch["const"], bare=False)
            elif branch["type"] == "string":
                texts.append(" & ".join([ANY_TEXT, *self._string_limits(branch)]))
            else:
                others.append(self._branch_body(branch))
        return texts + [one_of(words)] * bool(words), others + [one_of(literals)] * bool(literals)

    def python(self) -> str:
        """key=value, ..."""
        return self._arguments(lambda key, schema: f"{key} {self._value(schema)}", lambda keys: f'({keys}) "="', ", ")

    def _arguments(self, member: Member, spell: Callable[[str], str], separator: str) -> str:
        branches = self._branches(self._root)
        if branches is None or any("const" in branch for branch in branches):
            self._pass_over(self._root)
            branches = [self._root]
        options = [
            self._members(branch, member, lambda keys: spell(one_of(keys)), spell("/[A-Za-z0-9_]+/"), separator)
            for branch in branches
            if branch["type"] == "object"
        ]
        while self._undefined:
            name, schema = self._undefined.pop()
            self._rules.define(name, self._value_body(schema))
        return self._rules.rule(self._either(options))

    def _members(
        self, schema: Json, member: Member, spell: Callable[[list[str]], str], any_key: str, separator: str
    ) -> str:
        """In the schema's order. Other keys may follow if it allows them in so many words, or has no `properties`."""
        properties, required = self._get(schema, "properties", dict) or {}, self._get(schema, "required", list) or []
        others = schema.get("additionalProperties", "properties" not in schema)
        required_keys = dict.fromkeys(map(str, required), schema.get("additionalProperties", True))
        properties = properties | {key: value for key, value in required_keys.items() if key not in properties}
        rules, between = self._rules, literal(separator)
        # From the last member back: `first` is the rest when nothing has been written, and `rest` when something has.
        first = rest = '""'
        if others is not False:
            undeclared = f"({any_key}) & ~({spell(list(properties))})" if properties else any_key
            other = member(rules.terminal(undeclared), others)
            rest = rules.rule(f"({between} {other})*")
            first = rules.rule(f"({other} {rest})?")
        for key, part in reversed(properties.items()):
            if part is False and key not in required_keys:
                continue
            one, optional = member(rules.terminal(spell([key])), part), key not in required_keys
            first = rules.rule(f"{one} {rest} | {first}" if optional else f"{one} {rest}")
            rest = rules.rule(f"({between} {one}){'?' * optional} {rest}") if separator else first
        return first

    def _xml_value(self, schema: Any, form: ParameterForm, end: str) -> str:
        """With `end` after it. The parser reads a value as another type if it can, so no string may look like one."""
        branches = self._branches(schema)
        if branches is None and "string" not in ValueType([schema], self._root).kinds:
            return f"{self._value(schema)} {end}"
        if branches is None:
            self._pass_over(schema)
            branches = [{"type": "string"}]
        words = [word for branch in branches if "const" in branch for word in _spellings(branch["const"], bare=True)]
        strings = [branch for branch in branches if branch.get("type") == "string"]
        others = [branch for branch in branches if branch.get("type") not in (None, "string")]
        if strings and not any(branch.keys() & CONSTRAINTS for branch in strings + others):
            others = []  # any text is a valid value
        texts = [one_of(words)] if words else []
        for branch in strings:
            text = self._rules.terminal(text_without(form.reserved) if form.reserved else ANY_TEXT)
            if firsts := "".join(FIRST_CHARACTERS[other["type"]] for other in others):
                text += rf" & ~/\s*[{firsts}](?s:.*)/"
            texts.append(" & ".join([text, *self._string_limits(branch)]))
        options = [self._rules.terminal(f"{either(texts)} {end}")] if texts else []
        options += [f"{self._branch_body(branch)} {end}" for branch in others]
        return self._either(options)

    def _value(self, schema: Any) -> str:
        """The name of its rule. That is defined later, since schemas may refer to one another without end."""
        if id(schema) not in self._names:
            self._names[id(schema)] = self._rules.reserve()
            self._undefined.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _value_body(self, schema: Any) -> str:
        branches = self._branches(schema)
        if branches is None:
            return self._rules.json(self._standing_alone(schema), strict=self._strict)
        words = [word for branch in branches if "const" in branch for word in _spellings(branch["const"], bare=False)]
        options = [one_of(words)] if words else []
        return self._either(options + [self._branch_body(branch) for branch in branches if "const" not in branch])

    def _branch_body(self, branch: Json) -> str:
        rules, kind = self._rules, branch["type"]
        if kind == "object":

            def spell(keys: list[str]) -> str:
                return one_of(word for key in keys for word in _spellings(key, bare=False))

            any_key = r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""
            members = self._members(branch, lambda key, part: f'{key} ": " {self._value(part)}', spell, any_key, ", ")
            return f'"{{" {members} "}}"'
        if kind == "array":
            least, most = self._get(branch, "minItems", int) or 0, self._get(branch, "maxItems", int)
            if most == 0 or branch.get("items") is False:
                return '"[" "]"'
            item = self._value(branch.get("items", True))
            more = _repeat(max(least - 1, 0), None if most is None else most - 1)
            return f'"[" ({item} (", " {item}){more}){"" if least else "?"} "]"'
        as_json = rules.json(
            {key: branch[key] for key in branch if key in KEYWORDS[kind] | {"type"}}, strict=self._strict
        )
        if kind != "string":
            return as_json
        if branch.keys() & {"pattern", "format"}:
            text = " & ".join([r"/[^'\\\x00-\x1f]*/", *self._string_limits(branch)])
        else:
            text = PYTHON_CHARACTER + self._length(branch)
        return either([as_json, rules.terminal(f"/'/ ({text}) /'/")])

    def _string_limits(self, schema: Json) -> list[str]:
        """Regexes that its text must all match."""
        patterns = []
        if schema.keys() & {"minLength", "maxLength"}:
            patterns.append(f"/(?s:.){self._length(schema)}/")
        if (name := str(schema.get("format"))) in FORMATS:
            patterns.append(regex(FORMAT_PATTERNS[name], self._rules.param))
        if (pattern := self._get(schema, "pattern", str)) is not None:
            # It may match anywhere, unless it is anchored. As in JavaScript, \d and \w are ASCII.
            pattern = re.sub(r"(?s)\\.", lambda escape: ASCII_CLASSES.get(escape[0], escape[0]), pattern)
            before = "" if pattern.startswith("^") else ANY_TEXT
            after = "" if pattern.endswith("$") else ANY_TEXT
            patterns.append(f"({before} {regex(pattern, self._rules.param)} {after})")
        return patterns

    def _length(self, schema: Json) -> str:
        return _repeat(self._get(schema, "minLength", int) or 0, self._get(schema, "maxLength", int))

    def _branches(self, schema: Any, depth: int = 0) -> list[Json] | None:
        """Alternatives that have each one `type` or a `const`. None if the schema is not that simple."""
        self._rules.spend(1)
        schema = {} if schema is True else schema
        if not isinstance(schema, dict) or depth > MOST_NESTED_UNIONS or schema.keys() & RARE_KEYWORDS:
            return None
        keywords = schema.keys() & CONSTRAINTS
        if not keywords & COMBINING:
            kinds = schema.get("type", list(KEYWORDS))
            kinds = kinds if isinstance(kinds, list) else [kinds]
            if not all(isinstance(kind, str) and kind in KEYWORDS for kind in kinds):
                return None
            branches = [schema | {"type": kind} for kind in dict.fromkeys(kinds) if kind not in CONSTANTS]
            return branches + [{"const": value} for kind in CONSTANTS if kind in kinds for value in CONSTANTS[kind]]
        if keywords <= {"enum", "const"}:
            values = [schema["const"]] if "const" in schema else self._get(schema, "enum", list) or []
            self._rules.spend(len(values))
            return [{"const": value} for value in values]
        keyword, *more = keywords
        parts = [target_of(schema["$ref"], self._root)] if keyword == "$ref" else schema[keyword]
        if more or not isinstance(parts, list) or (keyword == "allOf" and len(parts) != 1):
            return None
        found: list[Json] = []
        for part in parts:
            if (of_part := self._branches(part, depth + 1)) is None:
                return None
            found += of_part
        if "type" in schema:
            kinds = ValueType.of({"type": schema["type"]}).kinds
            found = [branch for branch in found if "const" in branch or branch["type"] in kinds]
        return found

    def _standing_alone(self, schema: Any) -> Json:
        """A part of the tool's schema, with copies of the parts that it refers to."""
        numbers: dict[int, int] = {id(schema): 0}
        parts = [schema]

        def repoint(node: Json) -> Json:
            node = {key: value for key, value in node.items() if key not in ("$defs", "definitions", "$id", "$schema")}
            if (target := target_of(node.get("$ref"), self._root)) is not None:
                if numbers.setdefault(id(target), len(parts)) == len(parts):
                    parts.append(target)
                node["$ref"] = f"#/$defs/{numbers[id(target)]}"
            self._rules.spend(1)
            return node

        copies = {str(number): rewrite_schema(part, repoint) for number, part in enumerate(parts)}  # `parts` grows
        return {"$ref": "#/$defs/0", "$defs": copies}

    def _pass_over(self, schema: Any) -> None:
        if self._strict:
            keywords = schema.keys() & (RARE_KEYWORDS | COMBINING) if isinstance(schema, dict) else None
            what = min(keywords) if keywords else "a schema's type"
            raise RequestError(f"cannot be enforced in this model's form of call: {what}", self._rules.param)

    def _either(self, options: list[str]) -> str:
        if not options:
            raise RequestError("cannot be enforced: no value fits a schema", self._rules.param)
        return either(options)

    def _get(self, schema: Json, keyword: str, kind: type) -> Any:
        value = schema.get(keyword)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and type(value) is not kind:
            if self._strict:
                raise RequestError(f"cannot be enforced: {keyword} has the wrong type", self._rules.param)
            return None
        return value


def _repeat(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"


def _spellings(value: Any, *, bare: bool) -> list[str]:
    """JSON's and Python's. `bare` leaves a string without quotes."""
    return [value] if bare and isinstance(value, str) else [json.dumps(value, ensure_ascii=False), repr(value)]
