"""The life of the requests on one rank, from arrival to their last output."""

from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

from moray.engine.inbox import GrammarCompiled, Inbox
from moray.engine.sampling.draws import Masks
from moray.engine.sampling.grammar import Grammars, Matcher
from moray.engine.sampling.masks import MaskFiller
from moray.engine.sampling.sampler import Samples
from moray.errors import MorayError, RequestError
from moray.kernels.sampling.state import NONE_ALLOWED
from moray.messages.requests import Finish, Logprobs, Output, Request
from moray.scheduler.scheduler import Scheduler
from moray.scheduler.sequence import Sequence


class Compilation(NamedTuple):
    matchers: Future[list[Matcher]]
    wanted_by: set[str]


class Requests:
    """Used on the engine thread only."""

    def __init__(self, scheduler: Scheduler, grammars: Grammars, inbox: Inbox) -> None:
        self.scheduler, self._grammars, self._inbox = scheduler, grammars, inbox
        self._compiling: dict[str, Compilation] = {}
        self._matchers: dict[str, Matcher] = {}
        self._filler = MaskFiller()
        self._outputs: list[Output] = []

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def add(self, requests: list[Request]) -> None:
        sharing_a_grammar = defaultdict(list)
        for request in requests:
            if request.grammar is None:
                self.scheduler.add(Sequence(request))
            else:
                sharing_a_grammar[request.client, request.parent, request.grammar.text].append(request)
        for group in sharing_a_grammar.values():
            self._compile(group)

    def add_compiled(self, requests: list[Request], matchers: Future[list[Matcher]]) -> None:
        """Their grammar is ready, or has been refused."""
        for index, request in enumerate(requests):
            if self._compiling.pop(request.id, None) is None:  # aborted meanwhile
                continue
            if error := matchers.exception():
                self._fail(request, error)
            else:
                self._matchers[request.id] = matchers.result()[index]
                self.scheduler.add(Sequence(request))

    def remove(self, ids: list[str]) -> None:
        for request_id in ids:
            self.scheduler.remove(request_id)
            self._matchers.pop(request_id, None)
            if compilation := self._compiling.pop(request_id, None):
                compilation.wanted_by.remove(request_id)
                if not compilation.wanted_by:
                    compilation.matchers.cancel()

    def start_masks(self, sequences: list[Sequence], *, joining: bool = False) -> None:
        """Has other threads work on the `masks` of these sequences, all of whose tokens are known."""
        if self._matchers:
            matchers = {row: self._matchers.get(sequence.request.id) for row, sequence in enumerate(sequences)}
            self._filler.start({row: matcher for row, matcher in matchers.items() if matcher}, joining=joining)

    def masks(self, sequences: list[Sequence], *, started: bool = False) -> Masks:
        """By row, the tokens that each sequence with a grammar may draw."""
        if not self._matchers:
            return {}
        if not started:
            self.start_masks(sequences, joining=True)
        masks = {}
        for row, mask in self._filler.finish().items():
            if isinstance(mask, MorayError):
                self._fail(sequences[row].request, mask)
            else:
                masks[row] = mask
        return masks

    def accept(self, samples: Samples) -> None:
        """Wait for a step's tokens, and give each to its sequence unless that has ended meanwhile."""
        tokens, logprobs = samples.wait()
        for row, (sequence, token) in enumerate(zip(samples.sequences, tokens, strict=True)):
            sequence.unknown -= 1
            if not sequence.done:
                self.take(sequence, token, logprobs.get(row))

    def take(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        """The sequence's next token, or the sign that its draw has failed."""
        request = sequence.request
        if token < 0:
            self._fail(request, _draw_error(token))
            return
        sequence.tokens.append(token)
        matcher = self._matchers.get(request.id)
        finish: Finish | None = None
        try:
            # A request with max_tokens 0 only scores its prompt, and its token is thrown away.
            if request.max_tokens and (token in request.stop_ids or (matcher and matcher.advance(token))):
                finish = "stop"
            elif len(sequence.tokens) - request.prompt_len >= request.max_tokens:
                finish = "length"
        except MorayError as error:
            self._fail(request, error)
            return
        output = Output(request.id, token, finish, logprobs) if request.max_tokens else Output(request.id, None, finish)
        if len(sequence.tokens) == len(request.tokens) + 1:  # its first output on this rank
            output = output._replace(
                prompt_logprobs=sequence.prompt_logprobs,
                cached_tokens=sequence.cached_tokens,
                queue_seconds=sequence.queue_seconds or 0.0,
            )
            sequence.prompt_logprobs = None
        if sequence.preemptions:
            output, sequence.preemptions = output._replace(preemptions=sequence.preemptions), 0
        self._outputs.append(output)
        if finish:
            self.remove([request.id])

    def _compile(self, requests: list[Request]) -> None:
        matchers = self._grammars.start(requests)
        ids = {request.id for request in requests}
        self._compiling |= dict.fromkeys(ids, Compilation(matchers, ids))
        self._inbox.post_when_done(matchers, GrammarCompiled(requests, matchers))

    def _fail(self, request: Request, error: BaseException) -> None:
        code = error.code if isinstance(error, RequestError) else None
        self._outputs.append(Output(request.id, None, "error", error=str(error), error_code=code))
        self.remove([request.id])


def _draw_error(token: int) -> MorayError:
    if token == NONE_ALLOWED:
        return RequestError("no token is left that bad_words, allowed_token_ids and the other settings all allow")
    return MorayError("the model's logits for this request are not finite")
