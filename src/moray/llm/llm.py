"""`moray.LLM`: many prompts in one call, and their results when all have ended."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from moray.errors import MorayError
from moray.frontend.deltas import stream_deltas
from moray.frontend.frontend import PreparedRequest
from moray.llm.base import BaseLLM
from moray.llm.outputs import OutputBuilder, RequestOutput
from moray.llm.progress import ProgressMeter, UseTqdm
from moray.llm.prompts import CallReader, Messages, Prompt, blame, name_prompt
from moray.messages.sampling import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
FEW_LOGPROBS = 32
"""So many are unpacked while the ranks work on the next token. More would hold up the event loop."""


@dataclass(slots=True)
class _CallProgress:
    prompts: int = 0
    prompt_tokens: int = 0
    """Both of the prompts that have ended."""
    output_tokens: int = 0

    def show_on(self, meter: ProgressMeter) -> None:
        speeds = f"{meter.per_second(self.prompt_tokens)} in, {meter.per_second(self.output_tokens)} out"
        meter.show(self.prompts, f"tokens/s: {speeds}")


class LLM(BaseLLM):
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        priority: Sequence[int] | None = None,
        data_parallel_rank: int | None = None,
        use_tqdm: UseTqdm = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt is text, token ids, or a dict as in vLLM.

        A dict may hold a `cache_salt`. `priority` has a number for each prompt, and lower runs first.
        `data_parallel_rank` sends them all to that rank.
        """
        batch = _as_batch(prompts, Integral)
        prepare = CallReader(self._frontend, self._driver.model).completion
        return self._complete(batch, prepare, sampling_params, priority, data_parallel_rank, use_tqdm)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        *,
        priority: Sequence[int] | None = None,
        cache_salt: str | None = None,
        data_parallel_rank: int | None = None,
        use_tqdm: UseTqdm = True,
        **template: Any,
    ) -> list[RequestOutput]:
        """The next turn of one conversation, or of each of several. The text is the model's own, unparsed.

        `template` takes the chat route's fields for the template, such as `tools` and `chat_template_kwargs`.
        """
        batch = _as_batch(messages, Mapping)
        prepare = partial(CallReader(self._frontend, self._driver.model).chat, salt=cache_salt, template=template)
        return self._complete(batch, prepare, sampling_params, priority, data_parallel_rank, use_tqdm)

    def _complete(
        self,
        prompts: list[Any],
        prepare: Callable[[Any, SamplingParams, int], PreparedRequest],
        params: Params,
        priority: Sequence[int] | None,
        rank: int | None,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        each = _params_of_each(self.get_default_sampling_params() if params is None else params, len(prompts))
        priorities = _priority_of_each(priority, len(prompts))
        batch = []
        with ProgressMeter(use_tqdm, "Preparing prompts", len(prompts), leave=False) as meter:
            for index, prompt in enumerate(prompts):
                try:
                    batch.append(prepare(prompt, each[index], priorities[index]))
                except MorayError as error:
                    raise blame(error, name_prompt(index, prompt)) from None
                meter.show(len(batch))

        progress = _CallProgress()
        with ProgressMeter(use_tqdm, "Processed prompts", len(prompts)) as meter:
            builders = self._driver.run(self._generate(batch, prompts, rank, progress), lambda: progress.show_on(meter))
        results = [builder.build(str(next(self._numbers))) for builder in builders]
        _warn_of_failures(results, prompts)
        return results

    async def _generate(
        self, batch: list[PreparedRequest], prompts: list[Any], rank: int | None, progress: _CallProgress
    ) -> list[OutputBuilder]:
        """The whole batch is one job."""
        builders = [OutputBuilder(prepared, self._frontend.tokenizer) for prepared in batch]
        owners = [
            (builder, choice)
            for builder, prepared in zip(builders, batch, strict=True)
            for choice in range(len(prepared.requests))
        ]
        detokenizers = [detokenizer for prepared in batch for detokenizer in prepared.detokenizers]

        def blame_prompt(error: MorayError, index: int) -> MorayError:
            return blame(error, name_prompt(index, prompts[index]))

        async with self._driver.start(batch, rank, blame_prompt) as job:
            async for deltas in stream_deltas(job, detokenizers):
                for delta in deltas:
                    builder, choice = owners[delta.sequence.index]
                    builder.add(choice, delta)
                    if (delta.sequence.request.params.logprobs or 0) <= FEW_LOGPROBS:
                        builder.read_logprobs(choice)
                    progress.output_tokens += delta.detokenizer.count - delta.start
                    if not builder.running:
                        progress.prompts += 1
                        progress.prompt_tokens += delta.sequence.request.prompt_len
        return builders


def _as_batch(given: Any, part: type) -> list[Any]:
    """A list of prompts, from one or many. One prompt is text, a dict, or a list whose items are each a `part`."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and isinstance(items[0], part) else items


def _params_of_each(given: Any, prompts: int) -> list[SamplingParams]:
    is_one = isinstance(given, SamplingParams | Mapping) or not isinstance(given, Iterable)
    each: list[Any] = [given] * prompts if is_one else list(given)
    if len(each) != prompts:
        raise MorayError(f"there are {prompts} prompts and {len(each)} SamplingParams")
    return each


def _priority_of_each(given: Sequence[int] | None, prompts: int) -> list[int]:
    try:
        priorities = [0] * prompts if given is None else list(map(operator.index, given))
    except TypeError:
        raise MorayError("priority is a list of integers, one for each prompt") from None
    if len(priorities) != prompts:
        raise MorayError(f"there are {prompts} prompts and {len(priorities)} priorities")
    return priorities


def _warn_of_failures(results: list[RequestOutput], prompts: list[Any]) -> None:
    failed = [
        (index, output.stop_reason)
        for index, result in enumerate(results)
        for output in result.outputs
        if output.finish_reason == "error"
    ]
    if failed:
        index, reason = failed[0]
        first = name_prompt(index, prompts[index])
        warnings.warn(f"{len(failed)} sequences ended with an error, the first of {first}: {reason}", stacklevel=4)
