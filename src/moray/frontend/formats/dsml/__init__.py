"""DSML, of DeepSeek-V3.2 and V4: XML calls whose tags all hold a marker, and whose values say if they are strings.

With D for the marker: <Dinvoke name="NAME"><Dparameter name="KEY" string="true">VALUE</Dparameter></Dinvoke>.
"""

import re
from functools import partial
from typing import ClassVar

from moray.frontend.formats.base import ChatFormat, Json
from moray.frontend.formats.calls.form import CallForm, ParameterForm
from moray.frontend.formats.calls.json_call import read_call_of
from moray.frontend.formats.calls.value_type import ALL_KINDS, ValueType
from moray.frontend.formats.calls.values import quoted
from moray.frontend.formats.calls.xml_call import read_bare_value
from moray.frontend.formats.markers import ANY_MARKER, marker, spell_out
from moray.frontend.formats.scanner import LONGEST_NAME, Scanner, Steps
from moray.frontend.formats.think import THINK

BAR = "\uff5c"
DSML = marker(f"{BAR}DSML{BAR}")
SECTION, END_SECTION = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
V4_SECTION, V4_END_SECTION = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
SECTIONS, END_SECTIONS = (SECTION, V4_SECTION), (END_SECTION, V4_END_SECTION)
"""Each model is asked for its own, and either is read."""
INVOKE, END_INVOKE = f"<{DSML}invoke", f"</{DSML}invoke>"
PARAMETER, END_PARAMETER = f"<{DSML}parameter", f"</{DSML}parameter>"
STRING, NO_STRING = {"type": "string"}, {"type": sorted(ALL_KINDS - {"string"})}

# The model was trained on these words.
TOOLS = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{SECTION}" block like the following as part of your reply to the user:
{SECTION}
{INVOKE} name="$FUNCTION_NAME">
{PARAMETER} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{END_PARAMETER}
...
{END_INVOKE}
{INVOKE} name="$FUNCTION_NAME2">
...
{END_INVOKE}
{END_SECTION}

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should \
use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types \
(numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

{SECTION}
...
{END_SECTION}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
"""
INVOKES = r"""
{%- for call in message.tool_calls %}
    {{- '<¦DSML¦invoke name="' }}{{ call.function.name }}{{ '">\n' }}
    {%- for key, value in call.function.arguments.items() %}
        {{- '<¦DSML¦parameter name="' }}{{ key }}" string="{{ 'true' if value is string else 'false' }}">
        {{- value if value is string else value | tojson }}{{ '</¦DSML¦parameter>\n' }}
    {%- else %}{{ '\n' }}
    {%- endfor %}
    {{- '</¦DSML¦invoke>\n' }}
{%- endfor %}"""
# Reasoning is kept from the last user's message on. All system messages go to the front, as in V3.1's template.
TEMPLATE = r"""
{%- set last = namespace(user=-1) %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- for message in turns %}{% if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{{- '<¦begin▁of▁sentence¦>' }}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n') }}
{%- if tools %}{{ '\n\n' }}TOOLS
    {{- '\n<functions>\n' }}{% for tool in tools %}{{ tool.function | tojson }}{{ '\n' }}{% endfor %}
    {{- '</functions>\n' }}
{%- endif %}
{%- for message in turns %}
    {%- set reasons = thinking and loop.index0 >= last.user %}
    {%- set goes_on = add_generation_prompt or not loop.last %}
    {%- if message.role == 'user' %}
        {{- '<¦User¦>' }}{{ message.content }}
        {%- if goes_on %}{{ '<¦Assistant¦>' }}{{ '<think>' if reasons else '</think>' }}{% endif %}
    {%- elif message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '\n\n<function_results>' }}{% endif %}
        {{- '\n<result>' }}{{ message.content }}</result>
        {%- if loop.last or loop.nextitem.role != 'tool' %}
            {{- '\n</function_results>' }}{% if goes_on %}{{ '\n\n<think>' if reasons else '\n\n</think>' }}{% endif %}
        {%- endif %}
    {%- else %}
        {%- if reasons %}{{ message.reasoning_content }}</think>{% endif %}
        {{- message.content }}
        {%- if message.tool_calls %}
            {{- '\n\n<¦DSML¦function_calls>\n' }}@INVOKES@
            {{- '</¦DSML¦function_calls>' }}
        {%- endif %}
        {{- '<¦end▁of▁sentence¦>' }}
        {%- if (add_generation_prompt if loop.last else loop.nextitem.role == 'assistant') %}
            {{- '<¦Assistant¦>' }}{{ '<think>' if reasons else '</think>' }}
        {%- endif %}
    {%- endif %}
{%- endfor %}"""


def calls_between(section: str, end_section: str) -> CallForm:
    parameters = f'{PARAMETER} name="', '" string="', f"{END_PARAMETER}\n"
    return CallForm(
        # After free text, a grammar cannot tell the first < from that text. So the marker alone opens the calls too.
        openings=(f"\n\n{section}\n", f"{section}\n", f"{section[1:]}\n"),
        heads=((f'{INVOKE} name="', '">\n'),),
        tail=f"{END_INVOKE}\n",
        separators=("",),
        closings=(end_section,),
        syntax=ParameterForm(*parameters, type_tags=('true">', 'false">')),
    )


class DsmlFormat(ChatFormat):
    tool_parsers: ClassVar[tuple[str, ...]] = ("deepseek_v32",)
    markers = call_markers = DSML
    before_call_marker = "<"
    call_closers = (END_INVOKE, *END_SECTIONS)
    call_beginnings = unmarked_openings = ()
    forms = (calls_between(SECTION, END_SECTION),)
    template = TEMPLATE.replace("@INVOKES@", INVOKES).replace("¦", BAR).replace("TOOLS", spell_out(TOOLS))

    def read_opening(self, scanner: Scanner) -> Steps[bool]:
        while (yield from scanner.accept(*SECTIONS, *(section[1:] for section in SECTIONS))):
            pass
        return True

    def read_call(self, scanner: Scanner, *, marked: bool, listed: bool) -> Steps[bool]:
        if not (yield from scanner.accept(INVOKE, INVOKE[1:])):
            return False
        if not (written := (yield from _read_attributes(scanner)).get("name")):
            return False
        name = scanner.tool_named(written) or written
        if (yield from scanner.follows("{")):  # the model sometimes writes JSON instead
            yield from read_call_of(scanner, name)
            if (yield from scanner.follows(PARAMETER)):
                scanner.broken_calls.add(scanner.calls - 1)
        else:
            scanner.emit("call", name)
            yield from _read_parameters(scanner, ValueType.of(scanner.tools.get(name)))
        if scanner.calls - 1 in scanner.broken_calls and not scanner.ran_out:
            yield from _read_broken_rest(scanner)
        yield from scanner.accept(END_INVOKE)
        return True

    def history(self, messages: list[Json]) -> list[Json]:
        """Some clients send one turn's text and its calls as separate messages."""
        turns: list[list[Json]] = []
        for message in messages:
            if turns and _goes_on(turns[-1][-1], message):
                turns[-1].append(message)
            else:
                turns.append([message])
        return [_one_turn(parts) for parts in turns]


def _goes_on(earlier: Json, later: Json) -> bool:
    """A turn has its reasoning first and its calls last."""
    if earlier["role"] != "assistant" or later["role"] != "assistant" or later["content"].lstrip().startswith(THINK):
        return False
    return "tool_calls" in later or "tool_calls" not in earlier


def _one_turn(messages: list[Json]) -> Json:
    turn = dict(messages[0])
    for field in ("content", "reasoning_content", "thinking"):
        if texts := [message[field] for message in messages if message.get(field)]:
            turn[field] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", [])]:
        turn["tool_calls"] = calls
    return turn


def _read_broken_rest(scanner: Scanner) -> Steps[None]:
    """All tags hold the marker, so the arguments take the text up to a tag that ends their call."""
    foreign_markers = ANY_MARKER.replace(DSML, "")
    # A reader that has stopped at the marker has taken the tag's first characters already.
    if (yield from scanner.accept(*(tag.removeprefix("</") for tag in (END_INVOKE, *END_SECTIONS)))):
        return
    if (yield from scanner.follows(INVOKE.removeprefix("<"))):
        return
    while (yield from scanner.copy("arguments", "<" + foreign_markers)) == "<":
        if (yield from scanner.follows(END_INVOKE, INVOKE, *END_SECTIONS)):
            return
        start = scanner.position
        yield from scanner.accept("<")
        scanner.emit_arguments(scanner.since(start))


def _read_attributes(scanner: Scanner) -> Steps[dict[str, str]]:
    """The rest of an opening tag. None are given if it does not end."""
    start, is_quoted = scanner.position, False
    while (char := (yield from scanner.peek())) != ">" or is_quoted:
        if char in ANY_MARKER or char == "\n" or scanner.position - start == 2 * LONGEST_NAME:
            return {}
        is_quoted ^= char == '"'
        scanner.position += 1
    found = dict(re.findall(r'\s(name|string)="([^"]*)"', scanner.since(start)))
    scanner.position += 1
    return found


def _read_parameters(scanner: Scanner, expected: ValueType) -> Steps[None]:
    scanner.emit_arguments("{")
    given: set[str] = set()
    while True:
        start = scanner.position
        if (yield from scanner.follows(END_INVOKE, *END_SECTIONS, INVOKE)):
            scanner.emit_arguments("}")
            scanner.end_call()
            return
        attributes = (yield from _read_attributes(scanner)) if (yield from scanner.accept(PARAMETER)) else {}
        key = attributes.get("name")
        if key is None or key in given:
            if not scanner.ran_out:
                scanner.emit_arguments(scanner.since(start))
            return
        scanner.emit_arguments(f"{', ' if given else ''}{quoted(key)}: ")
        given.add(key)
        member = _narrowed(expected.member(key), attributes.get("string"))
        if not (yield from read_bare_value(scanner, member, partial(_at_end, scanner), ("\n", "<"))):
            return


def _narrowed(member: ValueType, is_string: str | None) -> ValueType:
    """The attribute decides wherever the schema allows both."""
    if "string" not in member.kinds or member.kinds == {"string"} or is_string not in ("true", "false"):
        return member
    return ValueType.of(STRING if is_string == "true" else NO_STRING)


def _at_end(scanner: Scanner) -> Steps[bool]:
    """Of a value. Takes its closing tag, or the line break before the next tag if the model has left that out."""
    start = scanner.position
    if (yield from scanner.take(END_PARAMETER)):
        return True
    yield from scanner.take("\n")
    tag = scanner.position
    for following in (PARAMETER, END_INVOKE):
        if (yield from scanner.take(following)):
            scanner.position = tag
            return True
    scanner.position = start
    return False
