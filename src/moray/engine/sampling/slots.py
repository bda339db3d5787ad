"""Puts a sequence's sampling settings, and what its tokens so far mean for them, into a slot on the device."""

import math
from collections.abc import Hashable

import numpy as np

from moray.engine.runner.uploads import upload
from moray.kernels.sampling.state import BANNED, DRAWN_ONCE, HELD, IN_PROMPT, SamplingState, SlotSettings
from moray.messages.requests import Request
from moray.messages.sampling import BAD_WORD_TOKENS, COLDEST
from moray.scheduler.sequence import Sequence


def temperature_of(request: Request) -> float:
    return request.params.temperature if request.params.temperature >= COLDEST else 0.0


def slot_settings(request: Request, vocab: int) -> SlotSettings | None:
    """None if the plain draw does all that it asks for."""
    params, temperature = request.params, temperature_of(request)
    top_k, top_p, min_p = (params.top_k, params.top_p, params.min_p) if temperature else (0, 1.0, 0.0)
    top_k = top_k if 0 < top_k < vocab else 0
    penalised = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    marked = bool(penalised or request.allowed_ids or (params.min_tokens and request.stop_ids))
    if not (top_k or top_p < 1 or min_p or marked or params.logit_bias or request.bad_words or request.grammar):
        return None
    return SlotSettings(
        temperature,
        top_k,
        top_p,
        temperature * math.log(min_p) if min_p else -math.inf,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        request.prompt_len + params.min_tokens,
        marked,
        len(params.logit_bias),
        len(request.bad_words),
    )


def load_slots(state: SamplingState, arrivals: list[tuple[int, Sequence, SlotSettings]]) -> None:
    """Each slot gets a sequence, all of whose tokens are known. From here on the draws keep it up to date."""
    where = state.settings.device
    slots = upload(np.array([slot for slot, _, _ in arrivals]), where)
    state.settings.index_copy_(0, slots, upload(np.array([settings for _, _, settings in arrivals], np.float64), where))
    marks_in: dict[Hashable, int] = {}  # hundreds of choices may arrive at once, while the whole group waits
    words_in: dict[Hashable, int] = {}
    for slot, sequence, settings in arrivals:
        if settings.marked:
            if (like := marks_in.setdefault(_source_of_marks(sequence), slot)) == slot:
                _load_marks(state, slot, sequence)
            else:
                state.marks[slot] = state.marks[like]
        if biases := sequence.request.params.logit_bias:
            state.bias_tokens[slot, : len(biases)] = upload(np.array(list(biases), np.int32), state.marks.device)
            amounts = np.array(list(biases.values()), np.float32)
            state.bias_amounts[slot, : len(biases)] = upload(amounts, state.marks.device)
        if words := sequence.request.bad_words:
            if (like := words_in.setdefault(id(words), slot)) == slot:
                _load_bad_words(state, slot, words)
            else:
                state.bad_words[slot, : len(words)] = state.bad_words[like, : len(words)]
            _load_recent(state, slot, sequence)


def _source_of_marks(sequence: Sequence) -> Hashable:
    """Equal for sequences whose marks are. Those of one call share their lists, so identity will do."""
    request = sequence.request
    if len(sequence.tokens) > request.prompt_len:
        return sequence
    prompt = id(request.tokens) if request.params.repetition_penalty != 1 else None
    return prompt, id(request.allowed_ids), request.stop_ids if request.params.min_tokens else None


def _load_marks(state: SamplingState, slot: int, sequence: Sequence) -> None:
    request, marks = sequence.request, state.marks[slot]
    marks.fill_(BANNED if request.allowed_ids else 0)
    additions = [(np.array(sequence.tokens[request.prompt_len :]), DRAWN_ONCE)]
    if request.allowed_ids:
        additions.append((np.array(request.allowed_ids), -BANNED))
    if request.params.min_tokens:
        additions.append((np.array(list(request.stop_ids)), HELD))
    if request.params.repetition_penalty != 1:
        in_prompt = np.zeros(len(marks), bool)
        in_prompt[np.array(sequence.tokens[: request.prompt_len])] = True
        additions.append((np.flatnonzero(in_prompt), IN_PROMPT))
    table = np.concatenate([[tokens, np.full(len(tokens), amount)] for tokens, amount in additions], 1)
    if table.size:
        tokens, amounts = upload(table.astype(np.int32), marks.device)
        marks.index_add_(0, tokens, amounts)


def _load_bad_words(state: SamplingState, slot: int, words: tuple[tuple[int, ...], ...]) -> None:
    table = np.full((len(words), BAD_WORD_TOKENS), -1, np.int32)
    for line, word in zip(table, words, strict=True):
        line[: len(word)] = word[::-1]
    state.bad_words[slot, : len(words)] = upload(table, state.marks.device)


def _load_recent(state: SamplingState, slot: int, sequence: Sequence) -> None:
    end = len(sequence.tokens)
    start = max(sequence.request.prompt_len, end - BAD_WORD_TOKENS)
    recent = np.full(BAD_WORD_TOKENS, -1, np.int32)
    recent[np.arange(start, end) % BAD_WORD_TOKENS] = sequence.tokens[start:]
    state.recent[slot] = upload(recent, state.marks.device)
