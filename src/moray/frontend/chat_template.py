"""A conversation as the prompt text that the model was trained on."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from moray.errors import MorayError, RequestError
from moray.frontend.conversation import Conversation, Message
from moray.frontend.formats.base import ChatFormat
from moray.frontend.jsontext import read_object
from moray.frontend.tokenizer import Tokenizer

RESERVED = {"messages", "conversations", "tools", "chat_template", "return_assistant_tokens_mask", "self"}
"""Arguments of the renderer, which a request must not reach through the template's variables."""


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


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, chat_format: ChatFormat, override: str | None) -> None:
        self._texts = _find_templates(folder, tokenizer, override)
        self._format = chat_format
        self._tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in tokenizer.settings.items()
            if name in ("bos_token", "eos_token", "pad_token", "unk_token") and value
        }
        for text in self._texts.values():
            try:
                _render([], chat_template=text)
            except TemplateSyntaxError as error:
                raise MorayError(f"the chat template has a fault on line {error.lineno}: {error.message}") from None
            if not _mentions(text, "messages"):
                raise MorayError("the chat template never uses `messages`")

    def render(self, chat: Conversation, tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        text = self._texts.get("default")
        if tools and self._texts.get("tool_use"):
            text = self._texts["tool_use"]
        if text is None:
            raise RequestError("the model has no chat template; start the server with --chat-template", "messages")
        for param, given in {"tools": bool(tools), "documents": bool(chat.documents)}.items():
            if given and not _mentions(text, param):
                raise RequestError(f"the model's chat template has no place for {param}", param)
        if reserved := variables.keys() & RESERVED:
            raise RequestError(f"cannot set {min(reserved)}", "chat_template_kwargs")
        messages = self._format.history([self._plain(message, text) for message in chat.messages])
        arguments: dict[str, Any] = {
            "tools": self._format.tool_definitions(tools) or None,
            "chat_template": text,
            **self._tokens,
            "documents": chat.documents,
            **variables,
            **_effort(chat.reasoning_effort, text),
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }
        try:
            rendered = _render([messages], **arguments)
        except Exception as error:  # a template is a program, and raises what it likes
            reason = str(error).partition("\n")[0]
            raise RequestError(f"the chat template refuses this conversation: {reason}", "messages") from None
        return str(rendered[0])

    def _plain(self, message: Message, template: str) -> dict[str, Any]:
        """In the form that templates expect: text for content, and arguments as objects."""
        plain = message.model_dump(include={"role", "name"}, exclude_none=True)
        plain["content"] = message.text
        if message.role == "developer" and not re.search("""['"]developer['"]""", template):
            plain["role"] = "system"
        if reasoning := message.reasoning or message.reasoning_content:
            plain |= {"reasoning_content": reasoning, "thinking": reasoning}
        if message.tool_call_id:
            plain["tool_call_id"] = self._format.call_id(message.tool_call_id)
        if not message.tool_calls:
            return plain
        functions = [
            {"name": call.function.name, "arguments": _arguments(call.function.arguments)}
            for call in message.tool_calls
        ]
        if not _mentions(template, "tool_calls"):  # it would drop them, as Granite's does
            plain["content"] += self._format.calls_as_text(functions)
            return plain
        plain["tool_calls"] = []
        for call, function in zip(message.tool_calls, functions, strict=True):
            if re.search(r"""\['arguments'\] *\+""", template):  # it joins them to text as they are, as DeepSeek's does
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            call_id = self._format.call_id(call.id) if call.id else call.id
            plain["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        return plain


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


def _render(conversations: list[Any], **arguments: Any) -> Any:
    # The import takes a second, which the processes that hold no template need not spend.
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template(conversations, **arguments)[0]


def _mentions(template: str, variable: str) -> bool:
    return re.search(rf"\b{variable}\b", template) is not None


def _arguments(arguments: str | dict[str, Any]) -> Any:
    """Text that is not an object stays text: the model may have written it, and the client only sends it back."""
    if isinstance(arguments, str):
        with suppress(RequestError):
            return read_object(arguments.encode() or b"{}")
    return arguments


def _effort(effort: str | None, template: str) -> dict[str, Any]:
    """The variables by which this template takes a `reasoning_effort`."""
    if effort is None:
        return {}
    if _mentions(template, "reasoning_effort"):
        if effort not in ("low", "medium", "high"):
            raise RequestError("this model takes low, medium or high", "reasoning_effort")
        return {"reasoning_effort": effort}
    if _mentions(template, "enable_thinking"):
        return {"enable_thinking": effort != "none"}
    if effort == "none" and "<think>" not in template:
        return {}
    raise RequestError("this model's reasoning cannot be adjusted", "reasoning_effort")
