"""Deltas as OpenAI's JSON. An unstreamed reply is the same rendering, of one delta that spans the whole sequence."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from pydantic_core import to_json

from moray.api.openai.schema import ChatBody, CompletionBody, Generation
from moray.frontend.detokenizer import Delta, Utf8
from moray.frontend.frontend import PreparedRequest
from moray.frontend.tokenizer import Tokenizer
from moray.messages.requests import LEAST_LOGPROB, Logprobs

Json = dict[str, Any]
USAGE = (
    b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":%d}}'
)


def finite(logprob: float) -> float:
    """JSON lacks minus infinity."""
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB


def event(value: Any) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


class Reply(ABC):
    prefix: str
    whole_object: str
    chunk_object: str
    text_field: bytes

    def __init__(self, body: Generation, plan: PreparedRequest, tokenizer: Tokenizer, model: str) -> None:
        self.options = body
        self.plan = plan
        self._tokenizer = tokenizer
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
        self._prompt_tokens = sum(request.prompt_len for request in plan.requests[:: body.n])
        self._completion_tokens = self._cached_tokens = 0
        self._counts = body.stream_options.include_usage
        self._counts_always = self._counts and body.stream_options.continuous_usage_stats
        head = to_json(self._head | {"object": self.chunk_object})[:-1].replace(b"%", b"%%")
        choice = b'{"index":%d,' + self.text_field + b',"logprobs":null,"finish_reason":null,"stop_reason":null}'
        self._pattern = b"data: " + head + b',"choices":[' + choice + b"]%b}\n\n"

    def whole(self, deltas: list[Delta]) -> Json:
        return self._render(deltas, self.whole_object) | {"usage": self._usage()}

    def chunk(self, delta: Delta) -> bytes:
        """A server-sent event. Empty when the tokens have added nothing to show, as half of a character does."""
        sequence, decoder, events, start = delta
        per_token = sequence.logprobs or self.options.return_token_ids
        if start and not (per_token or decoder.finish) and len(events) == 1 and events[0].kind == "content":
            self._completion_tokens += decoder.count - start
            return self._text_chunk(sequence.index, events[0].text)
        chunk = self._render([delta], self.chunk_object)
        if not (events or decoder.finish or start == 0 or per_token):
            return b""
        if self._counts:
            chunk["usage"] = self._usage() if self._counts_always else None
        return event(chunk)

    def _text_chunk(self, index: int, text: str) -> bytes:
        """Nearly all chunks hold text alone. This gives the same bytes as `_render` does, with less work."""
        usage = b',"usage":null' if self._counts else b""
        if self._counts_always:
            prompt, output = self._prompt_tokens, self._completion_tokens
            usage = USAGE % (prompt, output, prompt + output, self._cached_tokens)
        return self._pattern % (index, to_json(text), usage)

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def _render(self, deltas: list[Delta], kind: str) -> Json:
        reply: Json = self._head | {"object": kind, "choices": []}
        for delta in deltas:
            sequence, decoder, _, start = delta
            self._completion_tokens += decoder.count - start
            if start == 0 and sequence.index % self.options.n == 0:
                self._cached_tokens += sequence.cached_tokens
            choice = {"index": sequence.index, **self._choice(delta)}
            choice |= {"finish_reason": decoder.finish, "stop_reason": decoder.stop_reason}
            if self.options.return_token_ids:
                choice["token_ids"] = sequence.tokens[start : decoder.count]
            if start == 0:  # vLLM reports on a chat's prompt beside the choices, and on a completion's inside them
                self._describe_prompt(delta, reply if isinstance(self.options, ChatBody) else choice)
            reply["choices"].append(choice)
        return reply

    @abstractmethod
    def _choice(self, delta: Delta) -> Json: ...

    def _describe_prompt(self, delta: Delta, into: Json) -> None:
        prompt, count = delta.sequence.request.tokens, self.options.prompt_logprobs
        if self.options.return_token_ids:
            into["prompt_token_ids"] = prompt
        if count is not None:
            scores = zip(prompt[1:], delta.sequence.prompt_logprobs or [], strict=True)
            into["prompt_logprobs"] = [None, *(self._ranked(token, score, count) for token, score in scores)]

    def _ranked(self, chosen: int, score: Logprobs, count: int) -> Json:
        return {
            str(token): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._name(token)}
            for token, (logprob, rank) in ranked(chosen, score, count).items()
        }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.options.return_tokens_as_token_ids else self._tokenizer.name(token)

    def _echo(self, delta: Delta) -> str:
        return self.plan.echoes[delta.sequence.index // self.options.n]

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def ranked(chosen: int, score: Logprobs, count: int) -> dict[int, tuple[float, int | None]]:
    """Logprob and rank of the chosen token, then of the `count` likeliest. Outside those, the rank is unknown."""
    top = {token: (logprob, rank) for rank, (token, logprob) in enumerate(score.top[:count], 1)}
    return {chosen: (score.chosen, None), **top}


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    text_field = b'"text":%b'
    options: CompletionBody

    def _choice(self, delta: Delta) -> Json:
        text = "".join([event.text for event in delta.events])
        logprobs = None if self.options.logprobs is None else self._logprobs(delta, self.options.logprobs)
        return {"text": self._echo(delta) + text if delta.start == 0 else text, "logprobs": logprobs}

    def _logprobs(self, delta: Delta, count: int) -> Json:
        sequence, span = delta.sequence, slice(delta.start, delta.decoder.count)
        tokens = sequence.tokens[span]
        scores: list[Logprobs | None] = [*sequence.logprobs[span]]
        echo = self._echo(delta)
        offsets = [len(echo) + offset for offset in delta.decoder.offsets[span]]
        if self.options.echo and delta.start == 0:
            prompt = sequence.request.tokens
            tokens = prompt + tokens
            scores = [None, *(sequence.prompt_logprobs or []), *scores]
            offsets = self._offsets(prompt, echo) + offsets
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [score and finite(score.chosen) for score in scores],
            "top_logprobs": [
                score and {self._name(t): finite(logprob) for t, (logprob, _) in ranked(token, score, count).items()}
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _offsets(self, prompt: list[int], echo: str) -> list[int]:
        utf8, offsets, length = Utf8("replace"), [], 0
        for token in prompt:
            offsets.append(length)
            text = utf8.decode(self._tokenizer.piece(token))
            if not length and not echo.startswith(text):  # a BOS or a space that the tokenizer added is not echoed
                text = "" if token in self._tokenizer.special else text.removeprefix(" ")
            length += len(text)
        return offsets


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    text_field = b'"delta":{"content":%b}'
    options: ChatBody

    def __init__(self, body: ChatBody, plan: PreparedRequest, tokenizer: Tokenizer, model: str) -> None:
        super().__init__(body, plan, tokenizer, model)
        self._calls: Counter[int] = Counter()

    def _choice(self, delta: Delta) -> Json:
        logprobs = {"content": self._logprobs(delta)} if self.options.logprobs else None
        return {"delta" if self.options.stream else "message": self._message(delta), "logprobs": logprobs}

    def _message(self, delta: Delta) -> Json:
        index, first = delta.sequence.index, delta.start == 0
        texts: dict[str, list[str]] = {"content": [self._echo(delta)] if first else [], "reasoning": []}
        calls: list[Json] = []
        for kind, text in delta.events:
            if kind == "call":
                head = {"index": self._calls[index], "id": f"call_{secrets.token_hex(12)}", "type": "function"}
                calls.append(head | {"function": {"name": text, "arguments": ""}})
                self._calls[index] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls[index] - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
            else:
                texts[kind].append(text)
        content, reasoning = "".join(texts["content"]), "".join(texts["reasoning"])
        message: Json = {"role": "assistant"} if first else {}
        if not self.options.stream:
            message["content"] = content or (None if calls or reasoning else "")
            calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        elif content or first:
            message["content"] = content
        if reasoning and self.options.include_reasoning:  # vLLM has used both names, and clients read either
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message | {"tool_calls": calls} if calls else message

    def _logprobs(self, delta: Delta) -> list[Json]:
        span = slice(delta.start, delta.decoder.count)
        return [
            self._entry(token, score.chosen) | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for token, score in zip(delta.sequence.tokens[span], delta.sequence.logprobs[span], strict=True)
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": finite(logprob), "bytes": list(self._tokenizer.piece(token))}
