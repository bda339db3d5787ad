"""DeepSeek-V4's prompts. Its calls are V3.2's, in a section of another name."""

from moray.frontend.formats.dsml import (
    BAR,
    DSML,
    END_INVOKE,
    END_PARAMETER,
    INVOKE,
    INVOKES,
    PARAMETER,
    V4_END_SECTION,
    V4_SECTION,
    DsmlFormat,
    calls_between,
)
from moray.frontend.formats.markers import marker, spell_out

REMINDER = marker(f"<{BAR}latest_reminder{BAR}>")
"""Only V4's tokenizer has it. It opens a turn that no client can send."""

# The model was trained on these words.
TOOLS = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"{V4_SECTION}" block like the following:

{V4_SECTION}
{INVOKE} name="$TOOL_NAME">
{PARAMETER} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{END_PARAMETER}
...
{END_INVOKE}
{INVOKE} name="$TOOL_NAME2">
...
{END_INVOKE}
{V4_END_SECTION}

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, \
objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> \
BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{{% for tool in tools %}}{{{{ tool.function | tojson }}}}
{{% endfor %}}{{{{ '\\n' }}}}You MUST strictly follow the above defined tool name and parameter schemas to invoke tool \
calls.
"""
HIGH = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, \
rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, \
and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
MAX = """Reasoning Effort: Beyond maximum \u2014 exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the \
problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause \
rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no \
assumption remains unchecked and no error remains undiscovered.

"""
# Results of calls are part of a user's turn. Earlier reasoning is kept only where tools are on offer.
TEMPLATE = r"""
{%- set thinks = thinking | default(true) and reasoning_effort != 'none' %}
{%- set keeps = tools or not drop_thinking | default(true) %}
{%- set found = namespace(user=-1, system=-1) %}
{%- for message in messages %}
    {%- if message.role in ('user', 'tool') %}{% set found.user = loop.index0 %}{% endif %}
    {%- if message.role == 'system' and found.system < 0 %}{% set found.system = loop.index0 %}{% endif %}
{%- endfor %}
{%- macro offer() %}{% if tools %}{{ '\n\n' }}@TOOLS@{% endif %}{% endmacro %}
{{- '<¦begin▁of▁sentence¦>' }}
{%- if thinks and reasoning_effort not in ('minimal', 'low', 'medium') %}
    {%- if reasoning_effort == 'max' %}@MAX@{% else %}@HIGH@{% endif %}
{%- endif %}
{%- if found.system < 0 %}{{ offer() }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {%- if not loop.first and loop.previtem.role != 'assistant' %}{{ '\n\n' }}{% endif %}
        {{- message.content }}{% if loop.index0 == found.system %}{{ offer() }}{% endif %}
    {%- elif message.role in ('user', 'tool') %}
        {{- '\n\n' if not loop.first and loop.previtem.role in ('user', 'tool') else '<¦User¦>' }}
        {%- if message.role == 'tool' %}<tool_result>{{ message.content }}</tool_result>
        {%- else %}{{ message.content }}{% endif %}
    {%- else %}
        {%- set reasons = thinks and (keeps or loop.index0 > found.user) %}
        {{- '<¦Assistant¦>' }}{{ '<think>' if reasons else '</think>' }}
        {%- if reasons %}{{ message.reasoning_content }}</think>{% endif %}
        {{- message.content }}
        {%- if message.tool_calls %}
            {{- '\n\n<¦DSML¦tool_calls>\n' }}@INVOKES@{{ '</¦DSML¦tool_calls>' }}
        {%- endif %}
        {{- '<¦end▁of▁sentence¦>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<¦Assistant¦>' }}{{ '<think>' if thinks else '</think>' }}{% endif %}"""


def _template() -> str:
    text = TEMPLATE
    for name, words in {"TOOLS": spell_out(TOOLS), "HIGH": HIGH, "MAX": MAX, "INVOKES": INVOKES}.items():
        text = text.replace(f"@{name}@", words)
    return text.replace("¦", BAR)


class DsmlV4Format(DsmlFormat):
    tool_parsers = ("deepseek_v4",)
    markers = DSML + REMINDER
    forms = (calls_between(V4_SECTION, V4_END_SECTION),)
    template = _template()

    @property
    def inner_markers(self) -> str:
        return super().inner_markers.replace(REMINDER, "")
