"""Structured output on a rank: which tokens a request's llguidance grammar allows next."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from moray.engine.stack import large_stacks
from moray.errors import MorayError, RequestError
from moray.messages.requests import Grammar, Request
from moray.tokenizer_files import KIMI_SPLIT, TIKTOKEN, read_tiktoken, read_tokenizer, tokenizer_path

MASK_SECONDS, SPARE_SECONDS = 0.01, 1.0
"""The CPU time that a request's masks may take on average, and how far they may run over. All the step waits."""
STEP_SECONDS, QUICK_MASK_SECONDS = 0.1, 0.002
"""A request of many sequences gets less for a mask: its share of the first, and at least the second."""
TOO_COMPLEX = "is too complex to enforce"
ADVICE = "use smaller repeat counts, fewer optional parts or fewer alternatives"
LIBRARY_LIMITS = re.compile(
    r"(?i)fuel|too many|too large|too big|items; max is|precomputation failed|unable to determine if"
)


class TooComplex(RequestError):
    """The grammar ran into a limit on work."""


def refusal(error: str) -> RequestError:
    """llguidance's error, without what quotes the grammar or the output: the client has never seen that text."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ \||\^|<non-verbose|$)", line)]
    reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))
    if reason.startswith("invalid regex"):
        reason = f"invalid regex: {reason.rpartition('error: ')[2]}"
    if LIBRARY_LIMITS.search(reason[:100]):
        return TooComplex(f"{TOO_COMPLEX}; {ADVICE}")
    if reason.startswith("NoExtension"):
        reason = "no token fits"
    return RequestError(f"cannot be enforced: {reason[:300]}")


def load_tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    path = tokenizer_path(folder)
    try:
        if path.name == TIKTOKEN:  # converting it would hold up the engine's thread for seconds
            return _from_tiktoken(path, vocab_size)
        text = read_tokenizer(path)
        # A grammar never names the end token, so any special one that no chat format uses will do.
        special = [token for token in json.loads(text)["added_tokens"] if token["special"]]
        ends = [token for token in special if re.search("end.?of.?(text|sentence)|eos|</s>", token["content"])]
        return LLTokenizer(text, n_vocab=vocab_size, eos_token=(ends or special)[0]["id"])
    except (MorayError, ValueError, LookupError) as error:
        raise MorayError(f"structured output cannot use {path}: {error}") from None


def _from_tiktoken(path: Path, vocab_size: int) -> LLTokenizer:
    """The first control token, [BOS], is in no grammar, so it serves as the end token."""
    ranks, controls = read_tiktoken(path)
    ids = {token.content: number for number, token in enumerate(controls, len(ranks))}
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
        encoder=ranks, special_tokens=ids, pattern=KIMI_SPLIT, eos_token=len(ranks), n_vocab=vocab_size
    )
    return tokenizer


class CompiledGrammar:
    """Shared by a request's sequences. llguidance's copies share a lexer and its limits, so no other request may."""

    def __init__(self, tokenizer: LLTokenizer, text: str, vocab_size: int) -> None:
        self.end = tokenizer.eos_token
        """llguidance's one end-of-text token. A request's stop tokens stand in for it."""
        self.mask_length = -(-vocab_size // 32)
        self._spare_seconds = SPARE_SECONDS
        self.too_slow: str | None = None
        """Why its sequences must end, once the masks have run over their time."""
        self.begun: WeakSet[Matcher] = WeakSet()
        """The sequences that have sampled and not ended."""
        # Terse errors: the verbose ones quote the output and the grammar.
        self.start = LLMatcher(tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.start.compute_bitmask()  # this builds most of the lexer, which the engine thread should not wait for
        if self.start.is_error():
            raise refusal(self.start.get_error())

    def charge(self, seconds: float) -> None:
        """For one mask."""
        allowed = min(MASK_SECONDS, max(STEP_SECONDS / len(self.begun), QUICK_MASK_SECONDS))
        self._spare_seconds = min(self._spare_seconds + allowed - seconds, SPARE_SECONDS)
        if self._spare_seconds < 0:
            advice = f"ask for fewer sequences at once, or {ADVICE}" if allowed < MASK_SECONDS else ADVICE
            self.too_slow = f"{TOO_COMPLEX}: it takes over {allowed * 1000:.2g} ms a token; {advice}"


class Matcher:
    """One sequence's position in its grammar."""

    def __init__(self, grammar: CompiledGrammar, stop_ids: frozenset[int], output_so_far: list[int]) -> None:
        self.grammar = grammar
        self._stop_ids = stop_ids or frozenset([grammar.end])
        if output_so_far:
            self._matcher.consume_tokens(output_so_far)

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Made on first use, since each copy holds the grammar's text, and thousands of sequences may wait."""
        return self.grammar.start.deep_copy()

    def mask(self) -> NDArray[np.int32]:
        """[ceil(vocab / 32)], with the bit of each allowed token set."""
        grammar = self.grammar
        grammar.begun.add(self)
        if grammar.too_slow:
            raise TooComplex(grammar.too_slow)
        began = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: grammar.mask_length].copy()
        grammar.charge(time.thread_time() - began)
        self._check()
        bits[grammar.end // 32] &= ~np.uint32(1 << grammar.end % 32)
        if self._matcher.is_accepting():
            for token in self._stop_ids:
                bits[token // 32] |= np.uint32(1 << token % 32)
        if not bits.any():
            raise RequestError("cannot be enforced: no token fits")
        return bits.view(np.int32)

    def advance(self, token: int) -> bool:
        """Take the sampled token. True when the grammar can take no more."""
        if token in self._stop_ids:
            return True
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise refusal(self._matcher.get_error())


class Grammars:
    """Compiles grammars off the engine thread. A rank that is never sent one loads no tokenizer."""

    def __init__(self, folder: Path, vocab_size: int, verify: Callable[[], None] = lambda: None) -> None:
        """`verify` raises if the tokenizer is no longer the deployment's."""
        self._folder = folder
        self._vocab_size = vocab_size
        self._verify = verify
        # Each client has a thread for its costly grammars, and one for the rest.
        self._threads: defaultdict[tuple[str, bool], ThreadPoolExecutor] = defaultdict(_compiling_thread)
        self._compiled: WeakValueDictionary[tuple[str, str], CompiledGrammar] = WeakValueDictionary()

    def start(self, requests: list[Request]) -> Future[list[Matcher]]:
        """A matcher for each of these sequences, which share a request and a grammar. Cancel it when none is wanted."""
        grammar = requests[0].grammar
        assert grammar is not None
        return self._threads[requests[0].client, grammar.costly].submit(self._make_matchers, grammar, requests)

    def _make_matchers(self, grammar: Grammar, requests: list[Request]) -> list[Matcher]:
        key = requests[0].parent, grammar.text
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = CompiledGrammar(self._tokenizer, grammar.text, self._vocab_size)
        return [Matcher(compiled, request.stop_ids, request.tokens[request.prompt_len :]) for request in requests]

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return load_tokenizer(self._folder, self._vocab_size)
        finally:
            self._verify()


def _compiling_thread() -> ThreadPoolExecutor:
    executor = ThreadPoolExecutor(1, thread_name_prefix="grammar")
    with large_stacks():
        executor.submit(int)  # the first job starts the thread
    return executor
