"""Anthropic's routes: their blocks become a conversation, and their other fields the frontend's chat request."""

import re
from collections.abc import Sequence

from pydantic_core import to_json

from moray.api import limits
from moray.api.anthropic.reply import INVALID_JSON, MessagesReply
from moray.api.anthropic.schema import (
    CountTokensBody,
    DocumentBlock,
    InputMessage,
    MessagesBody,
    ReadableBlock,
    TextBlock,
    ThinkingBlock,
    ToolDefinition,
    ToolResultBlock,
    ToolUseBlock,
    ToolUseChoice,
)
from moray.api.pieces import Document
from moray.api.protocol.fitting import fit_effort
from moray.api.protocol.history import HistoryBuilder, Turn, unpack_reasoning
from moray.api.protocol.ignored import IgnoredFields
from moray.api.protocol.reading import Json, read_request, renaming
from moray.api.protocol.sampling import one_output_rule, sampling_params
from moray.errors import RequestError
from moray.frontend import long_text
from moray.frontend.conversation import Conversation, Effort
from moray.frontend.frontend import Frontend
from moray.frontend.request import ChatRequest, NamedTool, ToolChoice
from moray.messages.sampling import StructuredOutputs
from moray.messages.status import ModelInfo

NAMES = {"stop": "stop_sequences", "reasoning_effort": "thinking", "continue_final_message": "messages"}
BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: ?\w{1,64}=[^;\n]{0,256};){0,32}\s{0,8}")
"""Claude Code puts this first in `system`. It changes with every request, so no prefix would ever be cached."""
BLOCK_ROLES = {
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_use": "assistant",
    "tool_result": "user",
}
LOW_BUDGET, MEDIUM_BUDGET = 4096, 16384


def messages(frontend: Frontend, values: Json, model: ModelInfo, ignored: IgnoredFields, client: str) -> MessagesReply:
    body = read_request(MessagesBody, values, frontend.config, ignored)
    formats = {"output_config.format": body.output_config.format, "output_format": body.output_format}
    forms = {param: StructuredOutputs(json=given.definition) for param, given in formats.items() if given}
    with renaming(NAMES):
        request = ChatRequest(
            conversation=_conversation(body, frontend, ignored),
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
            params=sampling_params(body, frontend, body.stop_sequences, max_tokens=None),
            default_max_tokens=body.max_tokens,
            output_rule=one_output_rule({**forms, "structured_outputs": body.structured_outputs}),
            priority=body.priority,
            cache_salt=body.cache_salt,
            client=client,
        )
        prepared = frontend.prepare_chat(request, model)
    limits.compact_prompts(prepared.requests, model.vocab_size)
    return MessagesReply(body, prepared, frontend.config.model_names[0])


def count_tokens(frontend: Frontend, values: Json, model: ModelInfo, ignored: IgnoredFields) -> Document:
    body = read_request(CountTokensBody, values, frontend.config, ignored)
    with renaming(NAMES):
        pieces = frontend.tokenize_in_pieces(_conversation(body, frontend, ignored), add_special_tokens=False)
        return Document({"input_tokens": sum(map(len, pieces))}, held=0)


def _conversation(body: CountTokensBody, frontend: Frontend, ignored: IgnoredFields) -> Conversation:
    history = _history(body, frontend)
    # A last turn of the assistant's is a prefill: the model goes on from its text.
    last = history.turns[-1] if history.turns and body.messages[-1].role == "assistant" else Turn("user")
    is_prefilled = last.role == "assistant" and not last.calls
    if is_prefilled and not any(last.texts):
        history.turns.pop()
        is_prefilled = False
    functions = [] if body.tool_choice.type == "none" else list(map(_function, body.tools))
    effort = _wanted_effort(body)
    param = "thinking" if body.thinking else "output_config.effort"
    return history.conversation(
        functions,
        reasoning_effort=effort and fit_effort(frontend, effort, param, ignored),
        continue_final_message=is_prefilled,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _history(body: CountTokensBody, frontend: Frontend) -> HistoryBuilder:
    history = HistoryBuilder(frontend)
    for text in [body.system] if isinstance(body.system, str) else (block.text for block in body.system):
        billing = BILLING_HEADER.match(text)  # a gateway may have joined it to the instructions
        history.add_text("system", text[billing.end() :] if billing else text)
    last_user = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        is_cleared = message.role == "system" and message.clear_at == "next_user_message" and index < last_user
        if not is_cleared:
            _add_message(history, message, f"messages[{index}]")
    return history


def _add_message(history: HistoryBuilder, message: InputMessage, param: str) -> None:
    if isinstance(message.content, str):
        history.add_text(message.role, message.content)
        return
    for index, block in enumerate(message.content):
        if (role := BLOCK_ROLES.get(block.type, message.role)) != message.role:
            raise RequestError(f"a {block.type} block belongs in a message of the {role}", f"{param}.content[{index}]")
        if isinstance(block, ThinkingBlock):
            history.add_reasoning(block.thinking or unpack_reasoning(block.signature))
        elif isinstance(block, ToolUseBlock):
            broken = block.input.get(INVALID_JSON) if len(block.input) == 1 else None
            history.add_call(block.id, block.name, broken if isinstance(broken, str) else block.input)
        elif isinstance(block, ToolResultBlock):
            text = block.content if isinstance(block.content, str) else _text(block.content)
            failed = block.is_error or block.status == "failed"
            history.add_result(block.tool_use_id, f"Error: {text}" if failed else text)
        else:
            history.add_text(message.role, _text([block]))


def _text(blocks: Sequence[ReadableBlock]) -> str:
    texts = []
    for block in blocks:
        if isinstance(block, TextBlock):
            texts.append(block.text)
        elif isinstance(block, DocumentBlock):
            texts += [block.title, block.context, block.source.data]
        else:
            texts.append(block.tool_name)
    return long_text.join(filter(None, texts), "\n\n")


def _function(tool: ToolDefinition) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = f"Examples of its input: {to_json(tool.input_examples).decode()}"
        description = f"{description}\n\n{examples}" if description else examples
    return {"name": tool.name, "description": description, "parameters": tool.input_schema, "strict": tool.strict}


def _wanted_effort(body: CountTokensBody) -> Effort | None:
    """None leaves the model as its template has it."""
    thinking, effort = body.thinking, body.output_config.effort
    if thinking is None:
        return effort
    if thinking.type == "disabled":
        return "none"
    if effort or thinking.budget_tokens is None:
        return effort or "medium"
    if thinking.budget_tokens <= LOW_BUDGET:
        return "low"
    return "medium" if thinking.budget_tokens <= MEDIUM_BUDGET else "high"


def _tool_choice(choice: ToolUseChoice) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise RequestError("is required when the type is tool", "tool_choice.name")
    return NamedTool(choice.name)
