"""What `LLM` and `AsyncLLM` add to the ranks. tests/test_llm.py has them on a real model."""

import asyncio
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

import pytest
from tqdm import tqdm

from moray import LLM, AsyncLLM, MorayError, RequestOutputKind, SamplingParams
from moray.frontend import validation
from tests.api.scripted import VOCAB, ScriptedRank, letters, write_model
from tests.llm.standins import scripted
from tests.server import wait_until

HI = [{"role": "user", "content": "Hi"}]
LONG = SamplingParams(max_tokens=200)


@pytest.fixture
def rank():
    with scripted(rank := ScriptedRank()):
        yield rank


@pytest.fixture
def llm(rank, tmp_path):
    with LLM(write_model(tmp_path, "plain")) as llm:
        yield llm


@pytest.fixture
def streaming(rank, tmp_path):
    rank.step_seconds, rank.lockstep = 0.002, True
    with AsyncLLM(write_model(tmp_path, "plain")) as llm:
        yield llm


def fail_on_bang(request, output):
    if request.tokens[0] == ord("!"):
        raise MorayError("its logits are not finite")
    return letters(request, output)


def test_an_error_names_its_prompt(llm, rank):
    with pytest.raises(MorayError, match=r"^prompt 2 \('x{40}'\.\.\.\): prompt: this model's maximum context"):
        llm.generate(["a", "b", "x" * 300])
    with pytest.raises(MorayError, match=r"^prompt 1: prompt: token id 999 is outside"):
        llm.generate([[1], [999]])
    with pytest.raises(MorayError, match=r"^prompt 1 \('Ho'\): messages\[0\].role"):
        llm.chat([HI, [{"role": "nobody", "content": "Ho"}]])
    with pytest.raises(MorayError, match=r"^prompt 0 \('Hi'\): a conversation is a list of messages"):
        llm.chat("Hi")
    with pytest.raises(MorayError, match=r"takes moray\.SamplingParams"):
        llm.generate("a", {"max_tokens": 1})
    forms = [SamplingParams(structured_outputs={"regex": regex}) for regex in ("a", "[z-a]")]
    with pytest.raises(MorayError, match=r"^prompt 1 \('b'\): structured_outputs"):
        llm.generate(["a", "b"], forms)
    assert not rank.seen

    rank.script = fail_on_bang
    with pytest.warns(UserWarning, match=r"the first of prompt 1 \('!'\): its logits are not finite") as caught:
        results = llm.generate(iter(["a", "!"]))
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error"]
    assert caught[0].filename == __file__


def test_minus_one_asks_for_every_logprob(llm, rank):
    llm.generate("ab", SamplingParams(max_tokens=0, logprobs=-1, prompt_logprobs=-1, detokenize=False))
    assert (rank.seen[0].params.logprobs, rank.seen[0].params.prompt_logprobs) == (VOCAB, VOCAB)


def test_the_prompts_of_a_call_share_one_check_of_its_allowed_tokens(llm, rank, monkeypatch):
    checked, check = [], validation.check_ids
    monkeypatch.setattr(validation, "check_ids", lambda *given: (checked.append(given[-1]), check(*given)))
    params = SamplingParams(max_tokens=1, allowed_token_ids=[5, 6])
    llm.generate(["a", "b", "c"], params)
    assert checked.count("allowed_token_ids") == 1 and [sorted(seen.allowed_ids) for seen in rank.seen] == [[5, 6]] * 3
    params.allowed_token_ids.append(VOCAB)
    with pytest.raises(MorayError, match="outside the vocabulary"):
        llm.generate("a", params)


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_in_a_pipe(llm, monkeypatch):
    def stderr_of(*, terminal=False, **options):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda: terminal
        llm.generate(["a", "b", "c"], SamplingParams(n=2), **options)
        return stream.getvalue()

    assert re.search(r"\rProcessed prompts: 100%.* 3/3 .*tokens/s", stderr_of(terminal=True))
    assert stderr_of(terminal=True, use_tqdm=False) == ""
    assert "3/3" in stderr_of(use_tqdm=partial(tqdm, colour="green"))
    monkeypatch.setattr("moray.llm.progress.LINE_SECONDS", 3600)
    assert stderr_of() == ""
    monkeypatch.setattr("moray.llm.progress.LINE_SECONDS", 0)
    lines = stderr_of().split("\n")[:-1]
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert re.fullmatch(r"Processed prompts: 3/3 \[.*, tokens/s: [\d,]+ in, [\d,]+ out\]", lines[-1])


def test_closing_ends_a_call_in_another_thread(llm, rank):
    rank.held = True
    with ThreadPoolExecutor() as pool:
        call = pool.submit(llm.generate, "a")
        wait_until(lambda: rank.seen, 30, 0.01)
        llm.close()
        with pytest.raises(MorayError, match="closed"):
            call.result()


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_every_kind_of_stream_adds_up_to_the_same(streaming, method):
    async def read(kind):
        params = SamplingParams(n=2, seed=1, max_tokens=60, logprobs=1, prompt_logprobs=0, stop="zz", output_kind=kind)
        stream = getattr(streaming, method)("Hi" if method == "generate" else HI, params, "same")
        params.max_tokens = 1  # too late
        return [result async for result in stream]

    [whole], growing, deltas = (
        asyncio.run(read(RequestOutputKind[kind])) for kind in ("FINAL_ONLY", "CUMULATIVE", "DELTA")
    )
    assert growing[-1].outputs == whole.outputs and len(whole.outputs[0].text) > 1
    assert all(whole.outputs[1].text.startswith(result.outputs[1].text) for result in growing)
    assert [result.finished for result in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [result.prompt_logprobs for result in deltas if result.prompt_logprobs] == [whole.prompt_logprobs]
    for output in whole.outputs:
        parts = [part for result in deltas for part in result.outputs if part.index == output.index]
        assert sum(bool(part.text) for part in parts) > 1
        assert "".join(part.text for part in parts) == output.text
        assert [token for part in parts for token in part.token_ids] == output.token_ids
        assert [step for part in parts for step in part.logprobs] == output.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [output.finish_reason]
        assert parts[-1].cumulative_logprob == pytest.approx(output.cumulative_logprob)


@pytest.mark.parametrize("way", ["abort", "aclose", "cancel", "close"])
def test_a_stream_that_ends_early_frees_its_sequence(streaming, rank, way):
    rank.script = lambda request, output: setattr(rank, "held", True) or 97  # one token, and then no more

    async def read():
        async with aclosing(streaming.generate("a", LONG, "mine")) as stream:
            assert (await anext(stream)).outputs[0].text == "a"
            with pytest.raises(MorayError, match="mine is already running"):
                await anext(streaming.generate("b", LONG, "mine"))
            if way == "abort":
                await streaming.abort(["mine", "unknown"])
                [last] = [result async for result in stream]
                assert (last.finished, last.outputs[0].text, last.outputs[0].finish_reason) == (True, "a", "abort")
            elif way == "cancel":
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.01):
                        await anext(stream)
            elif way == "close":
                asyncio.get_running_loop().call_later(0.01, streaming.shutdown)
                with pytest.raises(MorayError, match="closed"):
                    await anext(stream)

    asyncio.run(read())
    wait_until(lambda: not rank.running, 30, 0.01)


def test_a_streams_error_names_its_request_and_spoils_no_other(streaming, rank):
    rank.script = fail_on_bang

    async def last(prompt):
        return [result async for result in streaming.generate(prompt, request_id=prompt[0])][-1].outputs[0]

    async def all_three():
        return await asyncio.gather(*map(last, ["a", "x" * 300, "!"]), return_exceptions=True)

    fine, refused, failed = asyncio.run(all_three())
    assert (len(fine.text), failed.finish_reason, failed.stop_reason) == (16, "error", "its logits are not finite")
    assert isinstance(refused, MorayError) and str(refused).startswith("request x: prompt: this model's maximum")
