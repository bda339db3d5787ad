"""`moray.LLM`: generation from Python, through the server's own gate and ranks but without HTTP."""

import asyncio
import atexit
import operator
import threading
import warnings
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Self, TypeVar

from moray.actors.cluster.connection import connect
from moray.actors.controller import Controller
from moray.api.openai.replies import ranked
from moray.api.openai.schema import Conversation
from moray.client.dispatcher import Dispatcher
from moray.config.engine import EngineConfig
from moray.config.serve import ServeConfig
from moray.errors import ErrorCode, MorayError
from moray.frontend.detokenizer import Delta, Detokenizer, collect
from moray.frontend.formats.scanner import Opening
from moray.frontend.formats.think import opening_of
from moray.frontend.frontend import Frontend
from moray.frontend.grammar import output_rule, reply_grammar
from moray.messages.requests import Logprobs, Request
from moray.messages.sampling import SamplingParams
from moray.messages.status import ModelInfo

T = TypeVar("T")
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
FRONTEND_FLAGS = ("chat_template", "reasoning_parser", "generation_config", "max_logprobs", "recovery_timeout")


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None
    """From 1. None for a chosen token that is not among the likeliest that were asked for."""
    decoded_token: str | None


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    """`stop`, `length` or `error`."""
    stop_reason: str | int | None
    """The stop string or token that ended it, or the error's message."""


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class _Input:
    text: str | None
    tokens: list[int]
    opening: Opening = "answer"


class LLM:
    """A model on Ray ranks. `flags` are those of `moray serve`, less the ones about HTTP."""

    def __init__(self, model: str | PathLike[str], **flags: Any) -> None:
        own = {name: flags.pop(name) for name in FRONTEND_FLAGS if name in flags}
        config = EngineConfig.parse({"model": fspath(model), **flags})
        # Only a server needs guarding against a large logprob count; the gate still holds it to the vocabulary.
        full = ServeConfig.parse(config.model_dump(exclude_unset=True), {"max_logprobs": 2**31}, own)
        self._frontend = Frontend(full)
        self._numbers = count()
        self._closed = False
        with ExitStack() as cleanup:
            cleanup.enter_context(connect(config))
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, name="moray-llm", daemon=True)
            thread.start()
            cleanup.callback(self._loop.close)
            cleanup.callback(thread.join)
            cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._model = self._run(self._start(config, cleanup))
            self._cleanup = cleanup.pop_all()
        atexit.register(self.close)  # after Ray's own hook, so it runs before it

    async def _start(self, config: EngineConfig, cleanup: ExitStack) -> ModelInfo:
        controller = Controller(config)
        cleanup.callback(lambda: self._run(controller.stop()))
        await controller.start()
        self._dispatcher = Dispatcher(controller.topology, config, self._frontend.config.recovery_timeout)
        cleanup.callback(lambda: self._run(self._dispatcher.close()))
        self._dispatcher.open()
        return await self._dispatcher.serving(through_loading=True)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        data_parallel_rank: int | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt is text, token ids, or a dict as in vLLM.

        `data_parallel_rank` sends them all to that rank. `use_tqdm` is accepted and does nothing.
        """
        single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch: Any = [prompts] if single else prompts
        return self._complete([self._input(prompt) for prompt in batch], sampling_params, data_parallel_rank)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]],
        sampling_params: Params = None,
        *,
        data_parallel_rank: int | None = None,
        use_tqdm: bool = False,
        **template: Any,
    ) -> list[RequestOutput]:
        """The next turn of one conversation, or of each of several. The text is the model's own, unparsed.

        `template` takes the chat route's fields for the template, such as `tools` and `chat_template_kwargs`.
        """
        inputs = []
        for turns in [messages] if messages and isinstance(messages[0], Mapping) else messages:
            chat = Conversation.read({"messages": list(turns), **template})
            text = self._frontend.render(chat, chat.tools)
            tokens = self._frontend.gate.encode(
                text, self._model, "messages", add_special_tokens=chat.add_special_tokens
            )
            inputs.append(_Input(text, tokens, opening_of(text, continues_message=chat.continue_final_message)))
        return self._complete(inputs, sampling_params, data_parallel_rank)

    def close(self) -> None:
        """Stop the ranks, and the Ray that was started for them."""
        atexit.unregister(self.close)
        self._closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this frees the sequences

    def _input(self, prompt: Any) -> _Input:
        if isinstance(prompt, Mapping):
            if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
                raise MorayError(f"a prompt's dict takes `prompt` or `prompt_token_ids`, and this has {list(prompt)}")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(prompt, str):
            return _Input(prompt, self._frontend.gate.encode(prompt, self._model, "prompt", add_special_tokens=True))
        try:
            return _Input(None, list(map(operator.index, prompt)))
        except TypeError:
            raise MorayError("a prompt is a string, a list of token ids, or a dict that holds one of those") from None

    def _complete(self, inputs: list[_Input], given: Params, rank: int | None) -> list[RequestOutput]:
        if self._closed:
            raise MorayError("this LLM has been closed")
        given = SamplingParams(**self._frontend.defaults) if given is None else given
        each = [given] * len(inputs) if isinstance(given, SamplingParams) else list(given)
        if len(each) != len(inputs):
            raise MorayError(f"there are {len(inputs)} prompts and {len(each)} SamplingParams")
        forms = {id(params): params.structured_outputs for params in each}
        rules = {key: output_rule(form, "structured_outputs") for key, form in forms.items() if form}
        requests: list[Request] = []
        decoders: list[Detokenizer] = []
        for item, params in zip(inputs, each, strict=True):
            constraint = (
                reply_grammar(self._frontend.chat_format, item.opening, rules[id(params)])
                if id(params) in rules
                else None
            )
            admitted = self._frontend.gate.admit(item.tokens, params, self._model, constraint)
            requests += admitted
            decoders += [Detokenizer(self._frontend.tokenizer, params, request.stop_ids) for request in admitted]

        async def run() -> list[Delta]:
            await self._dispatcher.serving()
            with self._dispatcher.start(requests, rank) as job:
                return await collect(job, decoders, tolerated=(ErrorCode.INVALID_REQUEST, ErrorCode.INTERNAL))

        deltas = self._run(run())
        if errors := [delta.sequence.error for delta in deltas if delta.decoder.finish == "error"]:
            warnings.warn(f"{len(errors)} sequences ended with an error, the first with: {errors[0]}", stacklevel=3)
        rest = iter(deltas)
        return [
            self._result(item, params, list(islice(rest, params.n))) for item, params in zip(inputs, each, strict=True)
        ]

    def _result(self, item: _Input, params: SamplingParams, deltas: list[Delta]) -> RequestOutput:
        def table(tokens: list[int], scores: list[Logprobs]) -> list[dict[int, Logprob]]:
            name = self._frontend.tokenizer.name
            return [
                {
                    token: Logprob(logprob, rank, name(token) if params.detokenize else None)
                    for token, (logprob, rank) in ranked(chosen, score, len(score.top)).items()
                }
                for chosen, score in zip(tokens, scores, strict=True)
            ]

        outputs = []
        for index, (sequence, decoder, events, _) in enumerate(deltas):
            tokens, scores = sequence.tokens[: decoder.count], sequence.logprobs[: decoder.count]
            scored = params.logprobs is not None
            outputs.append(
                CompletionOutput(
                    index=index,
                    text="".join([event.text for event in events]),
                    token_ids=tokens,
                    cumulative_logprob=sum(score.chosen for score in scores) if scored else None,
                    logprobs=table(tokens, scores) if scored else None,
                    finish_reason=decoder.finish,
                    stop_reason=str(sequence.error) if decoder.finish == "error" else decoder.stop_reason,
                )
            )
        first = deltas[0].sequence
        scored_prompt = (
            None if first.prompt_logprobs is None else [None, *table(item.tokens[1:], first.prompt_logprobs)]
        )
        number = str(next(self._numbers))
        return RequestOutput(number, item.text, item.tokens, scored_prompt, outputs, first.cached_tokens)
