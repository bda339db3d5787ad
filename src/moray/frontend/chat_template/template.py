"""A conversation as the prompt text that the model was trained on."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError, nodes

from moray.config.serve import ServeConfig
from moray.errors import MorayError, RequestError
from moray.frontend import limits, long_text
from moray.frontend.cancellation import check_cancelled
from moray.frontend.chat_template.efforts import (
    SWITCHES,
    USUAL_LEVELS,
    TemplateEfforts,
    find_efforts,
    with_both_switches,
)
from moray.frontend.chat_template.quoting import CONTINUE, MarkTemplate, StandIns
from moray.frontend.chat_template.sandbox import RenderBudget, TemplateSandbox, render
from moray.frontend.chat_template.traits import PROBE, USER, TemplateTraits, find_traits
from moray.frontend.conversation import Conversation, Message
from moray.frontend.encoder import check_unicode
from moray.frontend.formats.base import ChatFormat, Json
from moray.frontend.formats.think import END_THINK, THINK
from moray.frontend.jsontext import read_object
from moray.frontend.tokenizer import MarkedText, Tokenizer

RESERVED = {"messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask", "self"}
"""In transformers these are arguments of the renderer, and no variables for a request to set."""
BULKY_WEIGHT = 2**21


def read_template(source: str) -> str:
    """`source` is a file's path, or the template itself."""
    if "{{" in source or "{%" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MorayError(f"the chat template {source} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise MorayError(f"the chat template {source} cannot be read: {error.strerror}") from None
    except ValueError as error:  # a path with a NUL in it
        raise MorayError(f"the chat template {source} cannot be read: {error}") from None


class CompiledTemplate:
    """One template, and what it shows about the input that it expects."""

    def __init__(
        self, source: str, sandbox: TemplateSandbox, stand_ins: StandIns, defaults: Json, chat_format: ChatFormat
    ) -> None:
        try:
            tree = sandbox.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            self._program = sandbox.compile_bounded(MarkTemplate(stand_ins).visit(tree))
        except TemplateSyntaxError as error:
            raise MorayError(f"the chat template has a fault on line {error.lineno}: {error.message}") from None
        self.words = frozenset(re.findall(r"\w+", source))
        if "messages" not in self.words:
            raise MorayError("the chat template never uses `messages`")
        self.knows_developer = bool(re.search("""['"]developer['"]""", source))
        self.efforts = find_efforts(source, self.variables, lambda given: self._try(defaults | given, [USER], cue=True))
        self.traits = find_traits(partial(self._try, defaults), self.words, chat_format.history)

    def write(self, variables: Json, budget: RenderBudget) -> str:
        return render(self._program, variables, budget)

    def _try(
        self, defaults: Json, messages: list[Json], tools: list[Json] | None = None, *, cue: bool = False
    ) -> str | None:
        variables = defaults | {"messages": messages, "tools": tools, "add_generation_prompt": cue}
        with suppress(Exception):  # a template is a program, and raises what it likes
            return self.write(variables, RenderBudget(limits.PROMPT_CHARACTERS, "messages", bulky=False))
        return None


class BuiltInTemplate:
    """A chat format's own writing of prompts, in a template's place."""

    variables = frozenset(["tools"])
    knows_developer = True
    efforts = TemplateEfforts(USUAL_LEVELS)
    traits = TemplateTraits(PROBE, arguments="text")

    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format

    def write(self, variables: Json, budget: RenderBudget) -> str:
        return _join(self._format.write_prompt(variables), budget)


Template = CompiledTemplate | BuiltInTemplate


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, chat_format: ChatFormat, config: ServeConfig) -> None:
        sources = _find_templates(folder, tokenizer, config.chat_template)
        if not sources and chat_format.template:
            sources = {"default": chat_format.template}
        self._format = chat_format
        self._most_characters = max(limits.PROMPT_CHARACTERS, config.max_request_bytes * 5 // 4)
        self._stand_ins = StandIns(tokenizer, sources.values())
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in tokenizer.settings.items()
            if name in ("bos_token", "eos_token", "pad_token", "unk_token") and value
        }
        self._defaults: Json = self._stand_ins.mark(tokens | config.default_chat_template_kwargs)
        sandbox = TemplateSandbox()
        sandbox.filters["_role"] = self._stand_ins.mark_role
        self._templates = {
            name: CompiledTemplate(text, sandbox, self._stand_ins, self._defaults, chat_format)
            for name, text in sources.items()
        }
        is_replaced = config.chat_template is None and chat_format.replaces_template(sources.get("default"))
        self._built_in = BuiltInTemplate(chat_format) if is_replaced else None
        if template := self._choose(has_tools=True):
            chat_format.follow_template(template.traits.prompt_with_call, PROBE, template.variables)
        self._check_that_tokens_are_written_whole()

    @property
    def efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that the model takes."""
        template = self._choose(has_tools=False)
        return template.efforts.accepted if template else ()

    @property
    def traits(self) -> TemplateTraits:
        template = self._choose(has_tools=False)
        return template.traits if template else TemplateTraits()

    def render(self, chat: Conversation, tools: list[Json]) -> MarkedText:
        return self._stand_ins.prompt(self._render(chat, tools))

    def spell(self, prompt: MarkedText) -> str:
        """The prompt as people read it. Unlike its ids, this does not tell control tokens from their spelling."""
        return self._stand_ins.spell(prompt.text)

    def _choose(self, *, has_tools: bool, builtin_tools: Any = None) -> Template | None:
        # Only the checkpoint's template has the texts for gpt-oss's browser and python.
        if self._built_in and not (builtin_tools or self._defaults.get("builtin_tools")):
            return self._built_in
        return (self._templates.get("tool_use") if has_tools else None) or self._templates.get("default")

    def _render(self, chat: Conversation, tools: list[Json]) -> str:
        template = self._choose(has_tools=bool(tools), builtin_tools=chat.chat_template_kwargs.get("builtin_tools"))
        if not template:
            raise RequestError("the model has no chat template; start the server with --chat-template", "messages")
        for param, given in {"tools": bool(tools), "documents": bool(chat.documents)}.items():
            if given and param not in template.variables:
                advice = "start the server with a --chat-template that has"
                raise RequestError(f"the model's chat template has no place for {param}; {advice}", param)
        if reserved := (self._defaults.keys() | chat.chat_template_kwargs.keys()) & RESERVED:
            raise RequestError(f"cannot set {min(reserved)}", "chat_template_kwargs")

        _check_arguments(chat)
        messages = [self._plain(message, template.traits) for message in _in_order_of_calls(chat.messages)]
        fields = {"tools": tools, "documents": chat.documents, "chat_template_kwargs": chat.chat_template_kwargs}
        weights = {param: _weigh(value, param) for param, value in ({"messages": messages} | fields).items()}
        heaviest = max(weights, key=weights.__getitem__)
        budget = RenderBudget(self._most_characters, heaviest, bulky=weights[heaviest] > BULKY_WEIGHT)

        messages = [self._fit(message, template) for message in messages]
        if template is not self._built_in:
            messages = self._format.history(messages)
        if template.traits.needs_one_system_message:
            messages = _with_one_system_message(messages)
        if template.traits.needs_whole_tools:
            tools = [tool | {"function": _whole(tool["function"])} for tool in tools]
        variables = {
            "documents": chat.documents,
            **with_both_switches(self._defaults),
            **with_both_switches(chat.chat_template_kwargs),
            **template.efforts.variables(chat.reasoning_effort),
            "messages": messages,
            **(self._format.tool_variables(tools, partial(_join, budget=budget)) if tools else {"tools": None}),
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        if not chat.continue_final_message:
            return self._run(template, variables, budget)
        last = messages[-1]["content"]
        if len(messages) > 1 and last.lstrip().startswith(THINK) and END_THINK not in last:
            return self._continue_reasoning(template, variables, budget)
        messages[-1]["content"] += CONTINUE + " "
        text, found, rest = self._run(template, variables, budget).rpartition(CONTINUE)
        if not found or last.strip() not in text:
            problem = "the chat template changes or drops the last message, so it cannot be continued"
            raise RequestError(problem, "continue_final_message")
        text = text.replace(CONTINUE, "")  # a template may write a message twice
        return text if rest.startswith(" ") else text.rstrip()  # as the template would have trimmed it

    def _continue_reasoning(self, template: Template, variables: Json, budget: RenderBudget) -> str:
        """Templates take the message for an answer, and close the reasoning before it. So it goes after a new cue."""
        *earlier, last = variables["messages"]
        changes = dict.fromkeys(SWITCHES, True) | {"messages": earlier, "add_generation_prompt": True}
        text = self._run(template, variables | changes, budget)
        if text.rstrip().endswith(THINK):
            text = text.rstrip().removesuffix(THINK)
        return text + str(last["content"]).lstrip()

    def _run(self, template: Template, variables: Json, budget: RenderBudget) -> str:
        try:
            return template.write(variables, budget)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and raises what it likes
            reason = self._stand_ins.spell(str(error)[:1000].partition("\n")[0])
            raise RequestError(f"the chat template refuses this conversation: {reason}", "messages") from None

    def _plain(self, message: Message, traits: TemplateTraits) -> Json:
        """In the form that templates expect, with text for content."""
        check_cancelled()
        plain: Json = {"role": message.role}
        if message.name is not None:
            plain["name"] = message.name
        plain["content"] = message.text
        if reasoning := message.reasoning or message.reasoning_content:
            plain["reasoning_content"] = reasoning
        if message.tool_call_id:
            plain["tool_call_id"] = self._format.call_id(message.tool_call_id)
        for call in message.tool_calls:
            function = {"name": call.function.name, "arguments": _arguments(call.function.arguments, traits)}
            call_id = self._format.call_id(call.id) if call.id else call.id
            plain.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        return plain

    def _fit(self, message: Json, template: Template) -> Json:
        """Changes a plain message to suit this template, and lets an assistant's keep its markers."""
        check_cancelled()
        if message["role"] == "developer" and not template.knows_developer:
            message["role"] = "system"
        if message["role"] == "assistant":
            for field in message.keys() & {"content", "reasoning_content"}:
                message[field] = self._stand_ins.mark_only(message[field], self._format.inner_markers)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        functions = [call["function"] for call in message.get("tool_calls", [])]
        if functions and not template.traits.prompt_with_call:
            del message["tool_calls"]
            if message["role"] == "assistant":  # in any other turn, the calls' markers would be forged
                message["content"] += self._format.calls_as_text(functions)
        elif template.traits.arguments == "text":
            for function in functions:
                if not isinstance(function["arguments"], str):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message

    def _check_that_tokens_are_written_whole(self) -> None:
        """A control token that a template pieces together would be taken for a client's text."""
        user, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi"}
        tool = {"type": "function", "function": {"name": "f", "description": "Hi", "parameters": {"properties": {}}}}
        call = reply | {"reasoning": "Hi", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
        result = {"role": "tool", "tool_call_id": "1", "content": "Hi"}
        system = {"role": "system", "content": "Hi"}
        for messages, tools in [([user, reply, user], []), ([system, user], []), ([user, call, result], [tool])]:
            with suppress(RequestError):
                text = self._render(Conversation.read({"messages": messages}), tools)
                if token := self._stand_ins.find_unmarked(text):
                    raise MorayError(
                        f"the chat template builds the control token {token} from parts, so it cannot be told from a "
                        "client's text; pass a --chat-template that writes it whole"
                    )


def _find_templates(folder: Path, tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """By name. Most models have only `default`; some have another, `tool_use`, for when tools are on offer."""
    found = tokenizer.settings.get("chat_template")
    if override is not None:
        found = read_template(override)
    elif (folder / "chat_template.jinja").exists():
        found = read_template(str(folder / "chat_template.jinja"))
    if not found:
        return {}
    texts = {}
    for item in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        if not (isinstance(item, dict) and isinstance(item.get("template"), str)):
            raise MorayError("the chat_template in tokenizer_config.json is neither text nor a list of templates")
        texts[str(item.get("name"))] = item["template"]
    return texts


def _weigh(value: Any, param: str) -> int:
    """Roughly its size as indented JSON. Refuses what only Python can send: a surrogate would pass for a stand-in."""
    weight = 0
    level: list[Collection[Any]] = [[value]]  # not flattened: copying millions of values would hold the GIL
    for depth in range(1, 2 * limits.JSON_DEPTH + 1):  # a call's arguments are JSON within JSON
        check_cancelled()
        below: list[Collection[Any]] = []
        for item in chain.from_iterable(level):
            if isinstance(item, str):
                check_unicode(item, param)
                weight += len(item)
            elif isinstance(item, dict):
                below += [item, item.values()]
            elif isinstance(item, list | tuple):
                below.append(item)
            elif not isinstance(item, int | float | None):
                raise RequestError(f"holds a {type(item).__name__}, which JSON lacks", param)
        weight += 4 * depth * sum(map(len, level))
        if not any(below):
            return weight
        if sum(map(len, below)) > limits.PROMPT_CHARACTERS:  # in Python, a list can hold itself
            break
        level = below
    raise RequestError(f"nests deeper than the limit of {limits.JSON_DEPTH} levels", param)


def _check_arguments(chat: Conversation) -> None:
    """They are JSON within a string, so the limits on the body's values have not counted theirs."""
    given = (call.function.arguments for message in chat.messages for call in message.tool_calls)
    count = sum(text.count(mark) for text in given if isinstance(text, str) for mark in "[{,")
    if count > limits.ARGUMENT_VALUES:
        problem = f"its calls' arguments hold over {limits.ARGUMENT_VALUES} opening brackets and commas, the limit"
        raise RequestError(problem, "messages")


def _in_order_of_calls(messages: list[Message]) -> Iterator[Message]:
    """Clients match a result to its call by id, but most templates show no ids, so the model goes by their order."""
    places: dict[str | None, int] = {}
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        run = list(group)
        if not are_results:
            places = {call.id: place for place, call in enumerate(run[-1].tool_calls)}
        elif len(places.keys() & {result.tool_call_id for result in run}) == len(run):
            run.sort(key=lambda result: places[result.tool_call_id])
        yield from run


def _arguments(arguments: str | Json, traits: TemplateTraits) -> str | Json:
    """Text that is not an object is kept: the model may have written it, and the client only sends it back."""
    if not isinstance(arguments, str):
        return arguments
    text = arguments if arguments.strip() else "{}"
    if traits.arguments == "text" and traits.prompt_with_call:
        return text
    check_cancelled()
    with suppress(RequestError):
        return read_object(text.encode(errors="surrogatepass"))
    return {"unparsed_arguments": text} if traits.arguments == "object" else text


def _whole(function: Json) -> Json:
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    text = long_text.join([message["content"] for message in messages if message["role"] == "system"], "\n\n")
    return [{"role": "system", "content": text}, *(message for message in messages if message["role"] != "system")]


def _join(pieces: Iterable[str], budget: RenderBudget) -> str:
    texts, size = [], 0
    for piece in pieces:
        texts.append(piece)
        size += len(piece)
        budget.check_size(size)
        budget.check_time()
    return long_text.join(texts)
