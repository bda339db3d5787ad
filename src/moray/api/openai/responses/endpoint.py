"""POST /v1/responses: its items become a conversation, and its other fields the frontend's chat request."""

from moray.api import limits
from moray.api.openai.responses.reply import ResponsesReply
from moray.api.openai.responses.schema import (
    AllowedTools,
    CallOutputItem,
    CustomCallItem,
    InputText,
    MessageItem,
    ReasoningItem,
    ResponsesBody,
    TextFormat,
)
from moray.api.openai.responses.tools import CUSTOM_INPUT, function_name, offer_tools
from moray.api.protocol.fitting import fit_effort
from moray.api.protocol.history import HistoryBuilder, unpack_reasoning
from moray.api.protocol.ignored import IgnoredFields
from moray.api.protocol.reading import Json, read_request, renaming
from moray.api.protocol.sampling import ONLY_IN_CHAT, one_output_rule, sampling_params
from moray.errors import RequestError
from moray.frontend import long_text
from moray.frontend.frontend import Frontend
from moray.frontend.request import ChatRequest
from moray.messages.sampling import StructuredOutputs
from moray.messages.status import ModelInfo

NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}


def responses(
    frontend: Frontend, values: Json, model: ModelInfo, ignored: IgnoredFields, client: str
) -> ResponsesReply:
    body = read_request(ResponsesBody, values, frontend.config, ignored)
    if "message.output_text.logprobs" in body.include:
        raise RequestError(f"message.output_text.logprobs {ONLY_IN_CHAT}", "include")
    tools = offer_tools(body)
    effort = body.reasoning.effort and fit_effort(frontend, body.reasoning.effort, "reasoning.effort", ignored)
    forms = {"text.format": _form(body.text.format), "structured_outputs": body.structured_outputs}
    with renaming(NAMES):
        request = ChatRequest(
            conversation=_history(body, frontend).conversation(
                tools.functions, reasoning_effort=effort, chat_template_kwargs=body.chat_template_kwargs
            ),
            tool_choice=tools.choice,
            parallel_tool_calls=body.parallel_tool_calls,
            # The history may show other tools, and the client would run them.
            enforce_calls=isinstance(body.tool_choice, AllowedTools),
            params=sampling_params(body, frontend, body.stop, max_tokens=None),
            default_max_tokens=frontend.max_new_tokens if body.max_output_tokens is None else body.max_output_tokens,
            output_rule=one_output_rule(forms),
            priority=body.priority,
            cache_salt=body.cache_salt,
            client=client,
        )
        prepared = frontend.prepare_chat(request, model)
    limits.compact_prompts(prepared.requests, model.vocab_size)
    return ResponsesReply(body, prepared, tools.by_function, frontend.config.model_names[0])


def _history(body: ResponsesBody, frontend: Frontend) -> HistoryBuilder:
    history = HistoryBuilder(frontend)
    history.add_text("system", body.instructions or "")
    if isinstance(body.input, str):
        history.add_text("user", body.input)
        return history
    for item in body.input:
        if isinstance(item, MessageItem):
            history.add_text(item.role, _text(item.content))
        elif isinstance(item, ReasoningItem):
            text = _text(item.content) or unpack_reasoning(item.encrypted_content) or _text(item.summary)
            history.add_reasoning(text)
        elif isinstance(item, CallOutputItem):
            history.add_result(item.call_id, _text(item.output))
        else:
            arguments = {CUSTOM_INPUT: item.input} if isinstance(item, CustomCallItem) else item.arguments
            history.add_call(item.call_id, function_name(item.name, item.namespace), arguments)
    return history


def _text(content: str | list[InputText]) -> str:
    if isinstance(content, str):
        return content
    return long_text.join([part.text or part.refusal for part in content], "\n")


def _form(given: TextFormat) -> StructuredOutputs | None:
    if given.type == "text":
        return None
    if given.type == "json_object":
        return StructuredOutputs(json_object=True)
    if given.definition is None:
        raise RequestError("is required when the type is json_schema", "text.format.schema")
    return StructuredOutputs(json=given.definition)
