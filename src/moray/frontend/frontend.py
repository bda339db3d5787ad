"""From a request to the sequences that the ranks run, and to what turns their tokens back into text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from moray.config.serve import ServeConfig
from moray.errors import MorayError, RequestError
from moray.frontend import limits, long_text
from moray.frontend.body import validate
from moray.frontend.cancellation import check_cancelled
from moray.frontend.chat_template import ChatTemplate
from moray.frontend.conversation import Conversation, Tool
from moray.frontend.detokenizer import Detokenizer
from moray.frontend.formats.base import Parser
from moray.frontend.formats.scanner import Enforced
from moray.frontend.formats.table import choose_format
from moray.frontend.formats.think import opening_of
from moray.frontend.grammar import AllowedCalls, GrammarChecker, UnwrittenTags, reply_grammar
from moray.frontend.request import ChatRequest, CompletionRequest, GenerationRequest, NamedTool
from moray.frontend.tokenizer import HubTokenizer, MarkedText, Tokenizer
from moray.frontend.validation import Validator, check_ids
from moray.hub import read_json
from moray.messages.pin import ModelPin
from moray.messages.requests import Request
from moray.messages.sampling import SamplingParams
from moray.messages.status import ModelInfo
from moray.model_files import TEXT_FILES, ModelFiles

MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class PreparedRequest:
    """The sequences of one request, prompt by prompt and `n` to each."""

    requests: list[Request]
    detokenizers: list[Detokenizer]
    """One for each sequence."""
    texts: list[str | None]
    """Each prompt as text, before any truncation. None for token ids, and for a chat that is not `raw`."""
    echoes: list[str]
    """What each prompt puts before its replies."""


class Frontend:
    def __init__(self, config: ServeConfig, replica: int = 0, pin: ModelPin | None = None) -> None:
        """Raises a MorayError for any fault in the tokenizer, the chat template or the generation config.

        Without a `pin`, it resolves the model's revision and makes one.
        """
        self.config = config
        files = ModelFiles(config, pin)
        self.pin = files.pin
        with files.reading(TEXT_FILES) as folder:
            self.tokenizer = Tokenizer() if config.skip_tokenizer_init else HubTokenizer(folder)
            self.chat_format = choose_format(self.tokenizer, config.tool_call_parser, config.reasoning_parser)
            self.template = ChatTemplate(folder, self.tokenizer, self.chat_format, config)
            path = folder / "generation_config.json"
            saved = read_json(path) if config.generation_config == "auto" and path.exists() else {}
        self.grammar_checker = GrammarChecker(folder)
        seed = None if config.seed is None else f"{config.seed}/{replica}"
        self.validator = Validator(self.tokenizer, seed, config.max_logprobs)
        self.defaults = {name: saved[name] for name in MODEL_DEFAULTS if saved.get(name) is not None}
        """The model's own sampling parameters."""
        self.max_new_tokens: int | None = saved.get("max_new_tokens")
        """The model's own limit on the length of a chat's reply."""
        try:
            validate(SamplingParams, self.defaults | {"max_tokens": self.max_new_tokens})
        except RequestError as error:
            raise MorayError(f"{path}: {error}; --generation-config vllm ignores this file") from None

    def prepare_completion(self, request: CompletionRequest, model: ModelInfo) -> PreparedRequest:
        grammar = None
        if request.output_rule:
            grammar = reply_grammar(self.chat_format, "answer", request.output_rule, None, self.tokenizer.controls)
        sequences: list[Request] = []
        echoes = []
        echo_room = limits.ECHO_CHARACTERS // request.params.n
        for prompt in request.prompts:
            check_cancelled()
            tokens = self._tokenize(prompt, request, model, "prompt", add_special_tokens=request.add_special_tokens)
            params = _with_max_tokens(request, room=model.max_model_len - len(tokens))
            sequences += self.validator.admit(request, tokens, params, model, grammar)
            if not request.echo:
                echoes.append("")
            elif isinstance(prompt, str) and request.truncate_prompt_tokens is None:
                echoes.append(_echo([prompt], echo_room))
            else:
                echoes.append(_echo(self.tokenizer.decode_pieces(tokens), echo_room))
            echo_room -= len(echoes[-1])
        detokenizers = [Detokenizer(self.tokenizer, request.params, sequence.stop_ids) for sequence in sequences]
        texts = [prompt if isinstance(prompt, str) else None for prompt in request.prompts]
        return PreparedRequest(sequences, detokenizers, texts, echoes)

    def prepare_chat(self, request: ChatRequest, model: ModelInfo) -> PreparedRequest:
        chat = request.conversation
        tools = [] if request.tool_choice == "none" else chat.tools
        calls = None if request.raw else self._allowed_calls(request, tools)
        prompt = self.render(chat, tools)
        last = chat.messages[-1]
        own_text = last.text if last.role == "assistant" else ""
        opening = opening_of(prompt.text, own_text if chat.continue_final_message else None)
        grammar = None
        if request.output_rule or calls:
            grammar = reply_grammar(self.chat_format, opening, request.output_rule, calls, self.tokenizer.controls)

        tokens = self._tokenize(prompt, request, model, "messages", add_special_tokens=chat.add_special_tokens)
        params = _with_max_tokens(request, room=model.max_model_len - len(tokens))
        if self.chat_format.stop_ids:
            model = replace(model, eos_ids=model.eos_ids | self.chat_format.stop_ids)
        param = "prompt" if request.raw else "messages"
        sequences = self.validator.admit(request, tokens, params, model, grammar, param)

        if request.raw:  # parsed only to keep stop strings out of the reasoning
            schemas, parsed = {}, bool(request.params.stop) and self.chat_format.always_parsed
        else:
            schemas = {tool.function.name: tool.function.parameters or {} for tool in tools}
            parsed = bool(schemas) or self.chat_format.always_parsed
        enforced: Enforced = "nothing"
        if calls:
            enforced = "calls and answer" if request.output_rule else "calls"
        parallel = request.parallel_tool_calls
        detokenizers = []
        for sequence in sequences:
            parser = Parser(self.chat_format, opening, schemas, parallel, enforced) if parsed else None
            detokenizers.append(Detokenizer(self.tokenizer, request.params, sequence.stop_ids, parser, raw=request.raw))
        echo = _echo([own_text], limits.ECHO_CHARACTERS // request.params.n) if request.echo else ""
        return PreparedRequest(sequences, detokenizers, [self.template.spell(prompt) if request.raw else None], [echo])

    def tokenize(self, given: str | Conversation, *, add_special_tokens: bool) -> list[int]:
        """All the ids, whether or not they fit the context."""
        return list(chain.from_iterable(self.tokenize_in_pieces(given, add_special_tokens=add_special_tokens)))

    def tokenize_in_pieces(self, given: str | Conversation, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Some thousands of ids at a time. A list of millions holds the GIL whenever it is moved, walked or freed."""
        text = given if isinstance(given, str) else self.render(given, given.tools)
        count = 0
        for piece in self.tokenizer.encode_pieces(text, add_special_tokens=add_special_tokens):
            count += len(piece)
            if count > limits.TOKENIZED:
                param = "prompt" if isinstance(given, str) else "messages"
                raise RequestError(f"has over {limits.TOKENIZED} tokens, the limit", param)
            yield piece

    def detokenize(self, tokens: list[int], model: ModelInfo) -> str:
        check_ids(tokens, model, "tokens")
        texts, room = [], self.config.max_request_bytes
        for text in self.tokenizer.decode_pieces(tokens):
            texts.append(text)
            room -= len(text.encode())
            if room < 0:
                problem = f"their text is larger than the limit of {self.config.max_request_bytes} bytes"
                raise RequestError(problem, "tokens")
        return long_text.join(texts)

    def render(self, chat: Conversation, tools: list[Tool]) -> MarkedText:
        """The prompt of a conversation in which these tools are on offer."""
        asks_for_new_turn = chat.add_generation_prompt and "add_generation_prompt" in chat.model_fields_set
        if chat.continue_final_message and asks_for_new_turn:
            raise RequestError("cannot be combined with add_generation_prompt", "continue_final_message")
        offered = []
        for tool in tools:
            given = {field: getattr(tool.function, field) for field in ("name", "description", "parameters")}
            function = {field: value for field, value in given.items() if value is not None}
            offered.append({"type": "function", "function": function})
        return self.template.render(chat, offered)

    def _tokenize(
        self,
        prompt: str | MarkedText | list[int],
        request: GenerationRequest,
        model: ModelInfo,
        param: str,
        *,
        add_special_tokens: bool,
    ) -> list[int]:
        keep = request.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("must be positive, or -1", "truncate_prompt_tokens")
        if keep == -1:
            keep = max(model.max_model_len - (request.params.max_tokens or 1), 1)
        if isinstance(prompt, list):
            return prompt if keep is None else prompt[max(len(prompt) - keep, 0) :]
        if keep is None or keep > model.max_model_len:  # then a prompt that would be cut is too long anyway
            return self.validator.encode(prompt, model, param, add_special_tokens=add_special_tokens)
        return self.tokenizer.encode_last(prompt, keep, add_special_tokens=add_special_tokens)

    def _allowed_calls(self, request: ChatRequest, tools: list[Tool]) -> AllowedCalls | None:
        """The calls that a grammar has to allow or demand. None leaves the model free."""
        choice = request.tool_choice
        functions: list[dict[str, Any]] = [tool.function.model_dump() for tool in tools]
        if len({function["name"] for function in functions}) < len(functions):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, NamedTool):
            functions = [function for function in functions if function["name"] == choice.name]
            if not functions:
                raise RequestError(f"{choice.name} is not among the tools", "tool_choice")
            return AllowedCalls(functions, required=True, parallel=False)
        if choice == "required":
            if not tools:
                raise RequestError("`required` needs tools", "tool_choice")
            return AllowedCalls(functions, required=True, parallel=request.parallel_tool_calls)
        if not tools:
            return None
        if self.chat_format.tool_parser == "none" or not self.config.enable_auto_tool_choice:
            flag = "--tool-call-parser" if self.chat_format.tool_parser == "none" else "--enable-auto-tool-choice"
            raise RequestError(f"`auto` needs {flag}; `required` and a named tool work without it", "tool_choice")
        if isinstance(request.output_rule, UnwrittenTags):  # the client's tags say what a call must be
            return None
        if request.enforce_calls or request.output_rule is not None or any(tool.function.strict for tool in tools):
            return AllowedCalls(functions, required=False, parallel=request.parallel_tool_calls)
        return None


def _echo(pieces: Iterable[str], room: int) -> str:
    texts = []
    for text in pieces:
        texts.append(text)
        room -= len(text)
        if room < 0:
            raise RequestError(f"would repeat over {limits.ECHO_CHARACTERS} characters in all, the limit", "echo")
    return long_text.join(texts)


def _with_max_tokens(request: GenerationRequest, room: int) -> SamplingParams:
    """`room` is what the prompt leaves of the context. A `max_tokens` that stays None fills it."""
    params, default = request.params, request.default_max_tokens
    if params.max_tokens is None and default is not None and default <= room:
        return params.model_copy(update={"max_tokens": default})
    return params
