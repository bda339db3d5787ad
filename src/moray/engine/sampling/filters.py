"""What a request does to its logits before the draw. Each filter touches only the rows that ask for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moray.engine.runner.inputs import upload
from moray.messages.sampling import SamplingParams
from moray.scheduler.sequence import Sequence

COLDEST = 1e-5
"""Lower temperatures are greedy."""


def penalises(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def truncates(params: SamplingParams) -> bool:
    return params.temperature >= COLDEST and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0)


def held_back(sequence: Sequence) -> frozenset[int]:
    """Stop tokens that `min_tokens` still forbids."""
    request = sequence.request
    return request.stop_ids if len(sequence.tokens) - request.prompt_len < request.params.min_tokens else frozenset()


def _floats(values: list[float], logits: Tensor) -> Tensor:
    return upload(np.array(values, np.float32), logits.device)


def _cells(tokens_by_row: dict[int, list[int]], logits: Tensor) -> Tensor:
    """Indices into the flattened logits."""
    parts = [np.array(tokens, np.int64) + row * logits.shape[1] for row, tokens in tokens_by_row.items()]
    return upload(np.concatenate(parts), logits.device)


def add_biases(logits: Tensor, sequences: list[Sequence]) -> None:
    biases = {
        row: sequence.request.params.logit_bias | dict.fromkeys(held_back(sequence), -1e30)
        for row, sequence in enumerate(sequences)
    }
    if amounts := [amount for bias in biases.values() for amount in bias.values()]:
        cells = _cells({row: list(bias) for row, bias in biases.items()}, logits)
        logits.view(-1).index_add_(0, cells, _floats(amounts, logits))


def apply_penalties(logits: Tensor, sequences: list[Sequence]) -> None:
    """The repetition penalty looks at prompt and output, the other two at the output alone."""
    seen: dict[int, list[int]] = {}
    factors: list[float] = []
    amounts: list[float] = []
    for row, sequence in enumerate(sequences):
        params, prompt_len = sequence.request.params, sequence.request.prompt_len
        if penalises(params):
            history = np.array(sequence.tokens)
            tokens, which = np.unique(history, return_inverse=True)
            counts = np.bincount(which[prompt_len:], minlength=len(tokens))
            seen[row] = tokens.tolist()
            factors += [params.repetition_penalty] * len(tokens)
            amounts += (counts * params.frequency_penalty + (counts > 0) * params.presence_penalty).tolist()
    if seen:
        cells, factor = _cells(seen, logits), _floats(factors, logits)
        values = logits.view(-1)[cells]
        logits.view(-1)[cells] = torch.where(values > 0, values / factor, values * factor) - _floats(amounts, logits)


def apply_masks(logits: Tensor, masks: dict[int, NDArray[np.int32]]) -> None:
    """Each mask has a set bit for every token that its row's grammar allows."""
    if masks:
        rows = upload(np.array(list(masks)), logits.device)
        packed = upload(np.stack(list(masks.values())), logits.device)
        bits = (packed[..., None] >> torch.arange(32, dtype=torch.int32, device=logits.device)) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def truncate(logits: Tensor, sequences: list[Sequence]) -> None:
    """Top-k, then top-p over what is left, then min-p. Ties with the last token kept are kept too."""
    vocab = logits.shape[1]
    asking = {row: s.request.params for row, s in enumerate(sequences) if truncates(s.request.params)}
    if not asking:
        return
    counts = [min(params.top_k, vocab) if params.top_k > 0 else vocab for params in asking.values()]
    settings = [[params.temperature, params.top_p, params.min_p] for params in asking.values()]
    temperature, top_p, min_p = _floats([value for row in settings for value in row], logits).view(-1, 3, 1).unbind(1)
    rows = upload(np.array(list(asking)), logits.device)
    chosen = logits[rows]
    best = chosen.topk(max(counts)).values if max(counts) < vocab else chosen.sort(descending=True).values
    keep = torch.arange(best.shape[1], device=best.device) < upload(np.array(counts), logits.device)[:, None]
    weights = ((best - best[:, :1]) / temperature).exp_().mul_(keep)  # relative to the likeliest token
    # As integers, the sums do not depend on the order of adding, which torch picks by the batch's size.
    running = (weights * 2.0**40).long().cumsum_(1)
    keep[:, 1:] &= (running[:, :-1] < top_p * running[:, -1:]) | (top_p >= 1)
    keep &= weights >= min_p
    lowest = best.gather(1, (keep.sum(1, keepdim=True) - 1).clamp_(min=0))
    logits[rows] = chosen.masked_fill_(chosen < lowest, -torch.inf)
