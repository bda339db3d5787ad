"""From a request's body to sequences that the ranks can run."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from moray.api import limits
from moray.api.openai.schema import ChatBody, CompletionBody, Conversation, Generation, Tool, explain
from moray.config.serve import ServeConfig
from moray.errors import MorayError, RequestError
from moray.frontend.chat_template import ChatTemplate
from moray.frontend.detokenizer import Detokenizer
from moray.frontend.formats.base import ChatFormat, Parser
from moray.frontend.formats.table import choose_format
from moray.frontend.formats.think import opening_of
from moray.frontend.grammar import AllowedCalls, output_rule, reply_grammar
from moray.frontend.tokenizer import HubTokenizer, Tokenizer
from moray.frontend.validation import Validator
from moray.hub import fetch, read_json
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams, StructuredOutputs
from moray.messages.status import ModelInfo

MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
SAMPLING_FIELDS = set(SamplingParams.model_fields) - {"max_tokens", "logprobs", "prompt_logprobs", "structured_outputs"}
COSTLY_FIELDS = (
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "tools"),  # grammars
    "chat_template_kwargs",  # a template may loop as often as these say
)


@dataclass(frozen=True)
class PreparedRequest:
    """The sequences of one HTTP request, prompt by prompt and `n` to each."""

    requests: list[Request]
    decoders: list[Detokenizer]
    echoes: list[str]
    """What each prompt puts before its replies."""


class Frontend:
    def __init__(self, config: ServeConfig, replica: int = 0) -> None:
        """Raises a MorayError for any fault in the tokenizer, the chat template or the generation config."""
        self.config = config
        folder = fetch(config, weights=False)
        self.tokenizer = Tokenizer() if config.skip_tokenizer_init else HubTokenizer(folder)
        self.chat_format = choose_format(self.tokenizer, config.tool_call_parser, config.reasoning_parser)
        self.template = ChatTemplate(folder, self.tokenizer, self.chat_format, config.chat_template)
        self.gate = Validator(self.tokenizer, f"{config.seed}/{replica}", config.max_logprobs)
        path = folder / "generation_config.json"
        saved = read_json(path) if config.generation_config == "auto" and path.exists() else {}
        self.defaults = {name: saved[name] for name in MODEL_DEFAULTS if saved.get(name) is not None}
        self._max_new_tokens: int | None = saved.get("max_new_tokens")
        try:
            _sampling(self.defaults | {"max_tokens": self._max_new_tokens})
        except RequestError as error:
            raise MorayError(f"{path}: {error}; --generation-config vllm ignores this file") from None

    def completion(self, body: CompletionBody, model: ModelInfo) -> PreparedRequest:
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) > limits.PROMPTS:
            raise RequestError(f"holds {len(prompts)} prompts, and the limit is {limits.PROMPTS}", "prompt")
        if len(prompts) * body.n > limits.SEQUENCES:
            raise RequestError(f"prompts times n is {len(prompts) * body.n}, and the limit is {limits.SEQUENCES}", "n")
        self.gate.check_logprobs(body.logprobs, model, "logprobs")
        scored = [count for count in (body.logprobs if body.echo else None, body.prompt_logprobs) if count is not None]
        params = self._params(body, logprobs=body.logprobs, prompt_logprobs=max(scored, default=None))
        answer = _answer(body)
        constraint = answer and reply_grammar(ChatFormat({}), "answer", answer)
        requests, echoes = [], []
        for prompt in prompts:
            tokens = self._tokens(prompt, body, model, "prompt")
            limited = _limited(params, body.max_tokens, 16, model.max_model_len - len(tokens))
            requests += self.gate.admit(tokens, limited, model, constraint)
            verbatim = isinstance(prompt, str) and body.truncate_prompt_tokens is None
            echoes.append("" if not body.echo else prompt if verbatim else self.tokenizer.decode(tokens))
        _check_scoring(requests)
        return PreparedRequest(
            requests, [Detokenizer(self.tokenizer, params, request.stop_ids) for request in requests], echoes
        )

    def chat(self, body: ChatBody, model: ModelInfo) -> PreparedRequest:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("needs logprobs set to true", "top_logprobs")
        self.gate.check_logprobs(body.top_logprobs, model, "top_logprobs")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = self._params(body, logprobs=logprobs, prompt_logprobs=body.prompt_logprobs)
        tools = [] if body.tool_choice == "none" else body.tools
        answer = _answer(body)
        calls = self._calls(body, tools, constrained=answer is not None)
        text = self.render(body, tools)
        opening = opening_of(text, continues_message=body.continue_final_message)
        constraint = reply_grammar(self.chat_format, opening, answer, calls) if answer or calls else None
        tokens = self._tokens(text, body, model, "messages")
        wanted = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        limited = _limited(params, wanted, self._max_new_tokens, model.max_model_len - len(tokens))
        model = replace(model, eos_ids=model.eos_ids | self.chat_format.stop_ids)
        requests = self.gate.admit(tokens, limited, model, constraint, "messages")
        _check_scoring(requests)
        offered = {tool.function.name: tool.function.parameters or {} for tool in tools}
        parsed = bool(offered) or self.chat_format.always_parsed
        parsers = [
            Parser(self.chat_format, opening, offered, body.parallel_tool_calls) if parsed else None for _ in requests
        ]
        decoders = [Detokenizer(self.tokenizer, params, requests[0].stop_ids, parser) for parser in parsers]
        last = body.messages[-1]
        return PreparedRequest(requests, decoders, [last.text if body.echo and last.role == "assistant" else ""])

    def render(self, chat: Conversation, tools: list[Tool]) -> str:
        if (
            chat.continue_final_message
            and chat.add_generation_prompt
            and "add_generation_prompt" in chat.model_fields_set
        ):
            raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
        fields = {"name", "description", "parameters"}
        offered = [
            {"type": "function", "function": tool.function.model_dump(include=fields, exclude_none=True)}
            for tool in tools
        ]
        return self.template.render(chat, offered, self.config.default_chat_template_kwargs | chat.chat_template_kwargs)

    def _params(self, body: Generation, **logprobs: int | None) -> SamplingParams:
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("cannot be streamed; use echo with logprobs", "prompt_logprobs")
        given = {name: value for name, value in body if name in SAMPLING_FIELDS and value is not None}
        return _sampling(self.defaults | given | logprobs)

    def _tokens(
        self, prompt: str | list[int], body: CompletionBody | ChatBody, model: ModelInfo, param: str
    ) -> list[int]:
        keep, special = body.truncate_prompt_tokens, body.add_special_tokens
        if keep is None:
            return (
                self.gate.encode(prompt, model, param, add_special_tokens=special)
                if isinstance(prompt, str)
                else prompt
            )
        if keep == 0:
            raise RequestError("must be positive, or -1", "truncate_prompt_tokens")
        if keep == -1:
            keep = max(model.max_model_len - (getattr(body, "max_completion_tokens", 0) or body.max_tokens or 1), 1)
        tokens = self.tokenizer.encode(prompt, add_special_tokens=special) if isinstance(prompt, str) else prompt
        return tokens[max(len(tokens) - keep, 0) :]

    def _calls(self, body: ChatBody, tools: list[Tool], *, constrained: bool) -> AllowedCalls | None:
        """The calls that a grammar has to allow or demand. None leaves the model free."""
        choice = body.tool_choice
        functions = [tool.function.model_dump() for tool in tools]
        if len({function["name"] for function in functions}) < len(functions):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, Tool):
            functions = [function for function in functions if function["name"] == choice.function.name]
            if not functions:
                raise RequestError(f"{choice.function.name} is not among the tools", "tool_choice")
            return AllowedCalls(functions, required=True, parallel=False)
        if choice == "required" and not tools:
            raise RequestError("`required` needs tools", "tool_choice")
        if (
            choice == "auto"
            and tools
            and (self.chat_format.tool_parser == "none" or not self.config.enable_auto_tool_choice)
        ):
            lack = "--tool-call-parser" if self.chat_format.tool_parser == "none" else "--enable-auto-tool-choice"
            raise RequestError(f"`auto` needs {lack}; `required` and a named tool work without it", "tool_choice")
        if tools and (choice == "required" or constrained or any(tool.function.strict for tool in tools)):
            return AllowedCalls(functions, required=choice == "required", parallel=body.parallel_tool_calls)
        return None


def is_light(values: dict[str, Any]) -> bool:
    """Whether the work for a body, not yet validated, is only in proportion to its size."""
    prompt = values.get("prompt")
    several = isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt)
    return not several and values.get("n") in (None, 1) and not any(map(values.get, COSTLY_FIELDS))


def _sampling(values: dict[str, Any]) -> SamplingParams:
    try:
        return SamplingParams.model_validate(values)
    except ValidationError as error:
        raise explain(error, values, SamplingParams) from None


def _limited(params: SamplingParams, wanted: int | None, default: int | None, room: int) -> SamplingParams:
    """A default shrinks to fit the context; a limit that the client set does not."""
    if wanted is not None and wanted < 0:
        raise RequestError("must not be negative", "max_tokens")
    if wanted is None and default is not None and default <= room:
        wanted = default
    return params.model_copy(update={"max_tokens": wanted})


def _answer(body: Generation) -> str | None:
    """The rule for the reply's form, from whichever field gives one."""
    forms: dict[str, StructuredOutputs] = {}
    if body.response_format and body.response_format.type == "json_object":
        forms["response_format"] = StructuredOutputs(json_object=True)
    elif body.response_format and body.response_format.type == "json_schema":
        if body.response_format.json_schema is None:
            raise RequestError("is required when the type is json_schema", "response_format.json_schema")
        forms["response_format"] = StructuredOutputs(json=body.response_format.json_schema.definition)
    if body.structured_outputs:
        forms["structured_outputs"] = body.structured_outputs
    for kind in ("json", "regex", "choice"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            forms[f"guided_{kind}"] = StructuredOutputs.model_validate({kind: value})
    if not forms:
        return None
    param, *others = forms
    if others:
        raise RequestError(f"cannot be combined with {others[0]}", param)
    return output_rule(forms[param], param)


def _check_scoring(requests: list[Request]) -> None:
    top = requests[0].params.prompt_logprobs
    if (
        top is not None
        and (total := (top + 1) * sum(request.prompt_len for request in requests)) > limits.PROMPT_LOGPROBS
    ):
        raise RequestError(
            f"the prompts would have {total} logprobs, and the limit is {limits.PROMPT_LOGPROBS}", "logprobs"
        )
