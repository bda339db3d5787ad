"""From the prompts and parameters of a Python call to the frontend's requests."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict
from uuid import uuid4

from moray.errors import MorayError, RequestError
from moray.frontend.conversation import Conversation
from moray.frontend.detokenizer import Detokenizer
from moray.frontend.frontend import Frontend, PreparedRequest
from moray.frontend.grammar import output_rule
from moray.frontend.request import ChatRequest, CompletionRequest
from moray.messages.requests import Grammar
from moray.messages.sampling import LOGPROB_COUNTS, WHOLE_VOCABULARY, SamplingParams
from moray.messages.status import ModelInfo

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
QUOTED_CHARACTERS = 40


class _PromptOptions(TypedDict):
    """The fields of one prompt's request that completions and chat fill alike."""

    params: SamplingParams
    output_rule: Grammar | None
    priority: int
    id: str


class CallReader:
    """Of one call. The scheduler weighs all its prompts as one request."""

    def __init__(self, frontend: Frontend, model: ModelInfo) -> None:
        self._frontend = frontend
        self._model = model
        self._id = uuid4().hex
        self._known: dict[int, tuple[SamplingParams, Grammar | None]] = {}  # by identity: a schema is checked once

    def completion(self, prompt: Prompt, params: SamplingParams, priority: int) -> PreparedRequest:
        given, salt = _read_prompt(prompt)
        request = CompletionRequest(prompts=[given], cache_salt=salt, **self._options(params, priority))
        return self._frontend.prepare_completion(request, self._model)

    def chat(
        self, messages: Messages, params: SamplingParams, priority: int, salt: str | None, template: Mapping[str, Any]
    ) -> PreparedRequest:
        if isinstance(messages, str | Mapping) or not hasattr(messages, "__iter__"):
            raise MorayError("a conversation is a list of messages, each a dict with `role` and `content`")
        conversation = Conversation.read({"messages": list(messages), **template})
        request = ChatRequest(conversation=conversation, raw=True, cache_salt=salt, **self._options(params, priority))
        prepared = self._frontend.prepare_chat(request, self._model)
        if request.params.stop and self._frontend.chat_format.always_parsed:
            return prepared
        # No stop string has to be kept out of the reasoning, so the text can be given out as it comes.
        tokenizer = self._frontend.tokenizer
        plain = [Detokenizer(tokenizer, request.params, sequence.stop_ids) for sequence in prepared.requests]
        return replace(prepared, detokenizers=plain)

    def _options(self, given: SamplingParams, priority: int) -> _PromptOptions:
        if not isinstance(given, SamplingParams):
            raise MorayError(f"sampling_params takes moray.SamplingParams, and this is {type(given)}")
        if id(given) not in self._known:
            # A copy, since the program may change its own while this runs.
            fields = {name: list(value) for name, value in given if isinstance(value, list)}
            counts = {
                name: self._model.vocab_size for name in LOGPROB_COUNTS if getattr(given, name) == WHOLE_VOCABULARY
            }
            params = given.model_copy(update={**fields, **counts, "logit_bias": dict(given.logit_bias)})
            form = params.structured_outputs
            self._known[id(given)] = params, output_rule(form, "structured_outputs") if form else None
        params, rule = self._known[id(given)]
        return _PromptOptions(params=params, output_rule=rule, priority=priority, id=self._id)


def name_prompt(index: int, prompt: Any) -> str:
    """Its place in the call, and how its text or its last message begins."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content")
    elif isinstance(prompt, Mapping):
        prompt = prompt.get("prompt")
    if not isinstance(prompt, str):
        return f"prompt {index}"
    return f"prompt {index} ({prompt[:QUOTED_CHARACTERS]!r}{'...' if len(prompt) > QUOTED_CHARACTERS else ''})"


def blame(error: MorayError, name: str) -> MorayError:
    """The same error, with `name` before its message."""
    if not isinstance(error, RequestError):
        return MorayError(f"{name}: {error}")
    named = RequestError(f"{name}: {error}", code=error.code)
    named.param = error.param
    return named


def _read_prompt(prompt: Any) -> tuple[str | list[int], str | None]:
    """The prompt, and its `cache_salt`."""
    salt = None
    if isinstance(prompt, Mapping):
        keys = prompt.keys() - {"cache_salt"}
        if not keys or keys - {"prompt", "prompt_token_ids"}:
            raise MorayError(f"a prompt's dict takes `prompt` or `prompt_token_ids`, and this has {list(prompt)}")
        salt = prompt.get("cache_salt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return prompt, salt
    try:
        return list(map(operator.index, prompt)), salt
    except TypeError:
        raise MorayError("a prompt is a string, a list of token ids, or a dict that holds one of those") from None
