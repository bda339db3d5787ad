"""The drafters guess what they should, which equal outputs cannot show."""

import itertools
import json
import random

import pytest
import torch

from moray.engine.speculation.drafter import DraftVote
from moray.engine.speculation.ngram import NgramDrafter, look_up
from moray.scheduler.sequence import Chunk, Sequence
from tests.checkpoints import VOCAB, oracle
from tests.drafters import write_eagle3
from tests.engine.speculation import eagle3_reference
from tests.engine.speculation.eagle3_reference import DEPTH, HIDDEN, PROMPT, TEXT, summary
from tests.engine.speculation.standins import ahead, padded
from tests.ranks import Engines, request

WRONG_AT = {len(PROMPT) + 3, len(PROMPT) + 4, len(PROMPT) + 11}


def spread(logits, ids):
    """Over the target's vocabulary."""
    return logits.clone() if ids is None else torch.full([VOCAB], -torch.inf).index_copy_(0, ids.long(), logits)


def draft_logits(folder, config, long_step=None, **flags):
    """By a step's start and a draft's index in it, as far as the earlier drafts are right.

    The reply is dictated, and the drafts are the reply's tokens, but at a few places. The prompt runs in chunks.
    Another sequence comes before it in each step, and has no drafts. Nor have the first steps, so the draft model
    has to catch up. Step number `long_step` counts as too long for the backlog.
    """

    def wanted(chunk):
        return chunk.sequence.request.seed and chunk.start >= len(PROMPT) + 2

    def listen(engine):
        engine.heard, passes = {}, engine.drafter.runner
        padded(engine)
        if long_step is not None:
            steps = itertools.count()
            engine.drafter._backlog.may_wait = lambda votes: next(steps) != long_step
        draws, make_guesses, guessing = passes.draws, passes.guess, []

        def note(wanted, depth, rank, plan, lags):
            for sequence, start, _, count, _ in wanted:
                start += int(draws.accepted[lags[sequence].place]) if sequence in lags else 0
                guessing[:] = [(start, start + 1 + index) for index in range(count)]
            make_guesses(wanted, depth, rank, plan, lags)

        def draw(logits, inputs, ids=None):
            """Unlike a grammar, this dictates the reply and lets steps be queued ahead."""
            tokens = torch.tensor(TEXT + [0] * 64, dtype=torch.int32)[inputs.positions[: len(logits)]]
            if guessing:
                start, end = guessing.pop(0)
                assert inputs.positions[0] == end
                if WRONG_AT.isdisjoint(range(start + 1, end)) and end < len(TEXT):
                    engine.heard[start, end - start - 1] = spread(logits[0], ids)
                tokens[0] += end in WRONG_AT
            return tokens

        passes.guess, draws.draw_plainly, offer = note, draw, engine.drafter.offer
        engine.drafter.offer = lambda chunk, *rest: offer(chunk, *rest) if wanted(chunk) else 0

    config = config | {"num_speculative_tokens": DEPTH}
    with Engines(folder, after=listen, speculative_config=config, max_num_batched_tokens=48, **flags) as engines:
        engines.submit([request([1] * 20, 20), item := request(PROMPT, len(TEXT) - len(PROMPT), seed=1)])
        assert PROMPT + engines.outputs(item).tokens == TEXT
        heard = engines.call(lambda engine: engine.heard)
    assert len(heard) >= 8 and {index for _, index in heard} == set(range(DEPTH))
    return heard


@pytest.mark.parametrize(("family", "tp_size"), [("deepseek", 1), ("deepseek_v32", 1), ("glm4", 2), ("qwen35", 1)])
def test_mtp_has_the_logits_of_transformers(drafted, family, tp_size):
    from transformers.modeling_layers import MtpModel

    folder, config = drafted("mtp", family)
    heard = draft_logits(folder, config, tensor_parallel_size=tp_size, max_num_seqs=8)
    target = oracle(folder)
    target._keys_to_ignore_on_load_unexpected = [r"^mtp.*" if family == "qwen35" else r"model\.layers\.3.*"]
    text_config = target.config.get_text_config()
    text_config.num_mtp_layers, text_config.mtp_layer_types = 1, ["full_attention"]
    if family == "deepseek_v32":
        text_config.mtp_layer_types, text_config.mtp_mlp_layer_types = text_config.layer_types[:1], ["sparse"]
    decoder = target.get_decoder()
    layers, decoder.layers = decoder.layers, decoder.layers[:2]  # it copies the last layer's kind of norm
    mtp, tokens = MtpModel.from_pretrained(target).float(), torch.tensor([TEXT])
    decoder.layers = layers
    with torch.inference_mode():
        states = target(tokens, output_hidden_states=True).hidden_states[-1]
        for (start, index), logits in heard.items():
            hidden = states[:, :start]
            for end in range(start, start + index + 1):  # each pass adds a row, with its own last result
                result = mtp.forward_layer(0, hidden, torch.arange(end)[None] + 1, None, tokens[:, 1 : end + 1])
                hidden = torch.cat([hidden, result[:, -1:]], 1)
            torch.testing.assert_close(logits, mtp.shared_head(result[0, -1]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("variant", "long_step"), [*((variant, None) for variant in eagle3_reference.VARIANTS), ("usual", 3)]
)
def test_eagle3_has_the_logits_of_speculators(tmp_path, variant, long_step):
    target = eagle3_reference.write_target(tmp_path / "target")
    draft = write_eagle3(tmp_path / "draft", HIDDEN, **eagle3_reference.VARIANTS[variant])
    expected = json.loads(eagle3_reference.RECORD.read_text())[variant]
    tp_size = 1 + (variant == "gpt_oss")
    heard = draft_logits(target, {"model": str(draft)}, long_step, tensor_parallel_size=tp_size, max_num_seqs=8)
    for (start, index), logits in heard.items():
        assert summary(logits) == pytest.approx(expected[index][start - len(PROMPT)], abs=2e-3)


def test_ngram_goes_on_from_the_latest_of_the_longest_matches():
    rng = random.Random(0)
    for _ in range(2000):
        tokens = rng.choices([0, 0xD800, 200_000], k=rng.randint(1, 14))
        sizes = range(least := rng.randint(1, 3), least + rng.randint(1, 3))
        matches = [
            (size, end)
            for size in sizes
            for end in range(size, len(tokens))
            if tokens[end - size : end] == tokens[-size:]
        ]
        expected = (tokens[max(matches)[1] :] * 4)[:4] if matches else []
        assert look_up("".join(map(chr, tokens)), sizes, 4) == expected


def test_ngram_guesses_past_the_drafts_that_are_still_being_checked():
    drafter, sequence = NgramDrafter(range(2, 3)), Sequence(request([*range(20), 0, 1]))

    def drafts(start, lag):
        count = drafter.offer(Chunk(sequence, start, start + 1, True), 3, lag)
        return drafter.draft([Chunk(sequence, start, start + 1 + count, True)], {})[sequence]

    assert drafts(21, 0) == [2, 3, 4]
    assert drafts(22, 3) == [6, 7, 8]  # after those three, and the draw that follows them
    sequence.tokens = [*sequence.tokens, 2, 10, 11]  # so the last drafts follow from a wrong guess
    assert drafts(25, 3) == [13, 14, 15]


def test_ngram_reads_a_prompt_in_that_prompts_step(monkeypatch):
    drafter, sequence = NgramDrafter(range(2, 3)), Sequence(request([*range(20), 0]))
    drafter.plan([], [DraftVote(0, 0, 0, True, 0, 0, 0)])
    drafter.follow([Chunk(sequence, 0, 8, False)], torch.empty(0), {})
    monkeypatch.delattr("moray.engine.speculation.ngram._as_text")
    sequence.tokens = [*sequence.tokens, 1]
    assert drafter.offer(Chunk(sequence, 21, 22, True), 3, 0) == 3
    assert drafter.draft([Chunk(sequence, 21, 25, True)], {})[sequence] == [2, 3, 4]


def test_ngram_takes_ids_that_unicode_treats_apart():
    odd = [0xFEFF, 0, 0xD800, 0xDC00, 250_000, 0xFFFE]
    drafter, sequence = NgramDrafter(range(2, 3)), Sequence(request([*odd, *odd[:2]]))
    assert drafter.offer(Chunk(sequence, 7, 8, True), 4, 0) == 4
    assert drafter.draft([Chunk(sequence, 7, 12, True)], {})[sequence] == odd[2:]


def test_ngram_yields_two_tokens_a_step_when_granite_copies(granite):
    from tokenizers import Tokenizer

    passage = (
        "The harbour master wrote that the northern pier would close for repairs on Monday, that the ferries would "
        "leave from the old fish market instead, and that season tickets would stay valid for nine more days."
    )
    tokenizer = Tokenizer.from_file(f"{granite}/tokenizer.json")
    prompt = tokenizer.encode(f'original = "{passage}"\ncopy_of_original = "The harbour master wrote').ids
    config = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
    with Engines(granite, speculative_config=config, dtype="bfloat16", after=ahead) as engines:
        (result,) = engines.generate([request(prompt, 32)])
        steps = engines.call(lambda engine: engine.totals.steps)
    print(f"{len(result)} tokens in {steps} steps")
    assert passage[25:125] in tokenizer.decode(result.tokens) and len(result) >= 2 * steps
