"""Stand-ins for the ranks and the controller, which write the tokens that a test gives them."""

import asyncio
import json
import random
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moray.errors import MorayError
from moray.frontend.tokenizer import BYTES
from moray.messages.requests import PAGE_SIZE, Logprobs, Output
from moray.messages.status import Load, ModelInfo, Report, Topology


def deepseek(words):
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


VOCAB, EOS = 288, 256
SPECIAL = {
    "granite": ["<|tool_call|>"],
    "qwen3": [],
    "harmony": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"],
    "llama4": ["<|python_start|>", "<|python_end|>"],
    "mistral": ["[TOOL_CALLS]"],
    "deepseek": [deepseek(words) for words in ("calls begin", "calls end", "call begin", "sep", "call end")],
    "plain": [],
    "glm": [],
    "minimax": [],
    "kimi": [],
    "dsml": [f"<\uff5c{end}\u2581of\u2581sentence\uff5c>" for end in ("begin", "end")],
}
THINK = ["<think>", "</think>"]
KIMI = {
    "(": "<|tool_calls_section_begin|>", ")": "<|tool_calls_section_end|>", "<": "<|tool_call_begin|>",
    ">": "<|tool_call_end|>", "|": "<|tool_call_argument_begin|>",
}  # fmt: skip
NOT_SPECIAL = {
    "qwen3": [*THINK, "<tool_call>", "</tool_call>"],
    "glm": [*THINK, "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    "minimax": [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
    "kimi": [*THINK, *KIMI.values()],
    "dsml": [*THINK, "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "\uff5cDSML\uff5c", *SPECIAL["deepseek"]],
}
SPECIAL["dsml_v4"] = [*SPECIAL["dsml"], "<\uff5clatest_reminder\uff5c>"]
NOT_SPECIAL["dsml_v4"] = NOT_SPECIAL["dsml"]
TURNS = "{% if tools %}{{ tools | tojson }}\n{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
CUE = "\n{% endfor %}{% if add_generation_prompt %}[assistant]"
TEMPLATES = {
    "granite": TURNS + CUE + "{% endif %}",
    "llama4": TURNS + CALLS + CUE + "{% endif %}",
    "mistral": TURNS + "{% for c in m.tool_calls %}<{{ c.id }}>{% endfor %}{{ m.tool_call_id }}" + CUE + "{% endif %}",
    "deepseek": TURNS
    + "{% for c in m.tool_calls %}{{ c.function['arguments'] + ';' }}{% endfor %}"
    + CUE
    + "{% endif %}",
    "plain": TURNS + CUE + "{% endif %}",
    "qwen3": TURNS + CALLS + CUE + "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    "harmony": "{{ reasoning_effort | default('medium') }}\n" + TURNS + CALLS + CUE + "{% endif %}",
    "dsml": None,
    "dsml_v4": None,
    **dict.fromkeys(["glm", "minimax", "kimi"], TURNS + CUE + "{% endif %}"),
}


def write_model(folder, family):
    """A tokenizer with the family's marker tokens, in which token N is the byte N, and a chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE(dict(BYTES), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *SPECIAL[family]])
    tokenizer.add_tokens([*NOT_SPECIAL.get(family, []), "hello", " world"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATES[family]}))
    return folder


def model_info(max_model_len=8192):
    return ModelInfo("scripted", VOCAB, max_model_len, frozenset([EOS]))


def letters(request, output):
    """Like sampling, a function of the seed and the position."""
    return random.Random(request.seed + 1000003 * len(output)).randrange(ord("a"), ord("z") + 1)


def score(token, count):
    return Logprobs(-1 - token / 1000, [(200 + rank, -0.5 - rank) for rank in range(count)])


class ScriptedRank:
    """Each step writes `script(request, output so far)` for every request."""

    def __init__(self, script=letters, step_seconds=0.0):
        self.script, self.step_seconds = script, step_seconds
        self.steps_per_report = 1
        self.held = self.dead = False
        self.lockstep = False
        """Whether a step waits until the one before has been fetched."""
        self.running, self.seen, self.pages = {}, [], set()
        self.calls = Counter()
        self._boxes, self._filled = defaultdict(list), defaultdict(asyncio.Event)
        self._stepping = None

    async def submit(self, client, requests):
        self._count("submit")
        self.seen += requests
        self.running |= {r.id: (client, r, r.tokens[r.prompt_len :]) for r in requests}
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())

    async def abort(self, ids):
        self._count("abort")
        for id_ in ids:
            self.running.pop(id_, None)

    async def poll(self, client):
        self._count("poll")
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._filled[client].wait()
        self._count("report")
        self._filled[client].clear()
        waiting = self.held and sum(not output for _, _, output in self.running.values())
        return Report(self._boxes.pop(client, []), Load(len(self.running) - waiting, int(waiting), 0.0))

    async def counters(self):
        return {**self.calls, "clients": len(self._filled)}

    def die(self):
        self.dead = True
        self.running.clear()
        for filled in self._filled.values():
            filled.set()

    def _count(self, call):
        if self.dead:
            raise ConnectionError("the rank is dead")
        self.calls[call] += 1

    async def _run(self):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self.running:
            for _ in range(0 if self.held or (self.lockstep and self._boxes) else self.steps_per_report):
                self.calls["step"] += 1
                for client, request, output in list(self.running.values()):
                    self._boxes[client].append(self._step(request, output))
                    self._filled[client].set()
            due = max(due + (0.01 if self.held else self.step_seconds), loop.time())
            await asyncio.sleep(due - loop.time())

    def _step(self, request, output):
        params, result = request.params, Output(request.id, None, "length")
        if not output:
            count = params.prompt_logprobs
            scores = None if count is None else [score(token, count) for token in request.tokens[1:]]
            result = result._replace(prompt_logprobs=scores, cached_tokens=self._cache(request.tokens))
        try:
            if request.max_tokens:
                token, last = self.script(request, output), False
                token, last = token if isinstance(token, tuple) else (token, last)
                output.append(token)
                finish = "stop" if last or token in request.stop_ids else "length" * (len(output) == request.max_tokens)
                logprobs = None if params.logprobs is None else score(token, params.logprobs)
                result = result._replace(token=token, finish=finish or None, logprobs=logprobs)
        except MorayError as error:
            result = Output(request.id, None, "error", error=str(error), error_code=getattr(error, "code", None))
        if result.finish:
            self.running.pop(request.id, None)
        return result

    def _cache(self, tokens):
        pages = [hash(tuple(tokens[:end])) for end in range(PAGE_SIZE, min(len(tokens), 4096), PAGE_SIZE)]
        cached = PAGE_SIZE * len(self.pages.intersection(pages))
        self.pages.update(pages)
        return cached


class Handle:
    """Calls an object in this process the way that Ray calls an actor."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        method = getattr(self._target, name)
        return SimpleNamespace(remote=lambda *args: asyncio.ensure_future(method(*args)))


class ScriptedController:
    def __init__(self, model, ranks):
        self.now = Topology(0, "serving", ranks, model, generations=dict.fromkeys(ranks, "0"))
        self._changed, self._generation = asyncio.Event(), 0

    def publish(self, **changes):
        """Unless `generations` says otherwise, all ranks are one group, which forms again to serve or to grow."""
        before, now = self.now, replace(self.now, version=self.now.version + 1, **changes)
        resumed = now.state == "serving" != before.state
        gained = now.state == "serving" and any(before.ranks.get(rank) != new for rank, new in now.ranks.items())
        self._generation += resumed or gained
        self.now = replace(now, generations=changes.get("generations", dict.fromkeys(now.ranks, str(self._generation))))
        self._changed.set()
        self._changed = asyncio.Event()

    async def start(self):
        pass

    async def stop(self):
        self.publish(state="stopped", ranks={})

    async def topology(self, known=-1):
        if known == self.now.version:
            await self._changed.wait()
        return self.now

    async def status(self):
        calls = [await handle.counters.remote() for handle in self.now.ranks.values()]
        return {"state": self.now.state, "error": self.now.error, "groups": [], "calls": calls}

    async def metrics(self):
        return "up 1\n"

    async def rebalance(self):
        raise MorayError("balancing is off")

    async def profile(self, on, config=None):
        raise MorayError("profiling is off")

    async def scale(self, replicas):
        raise MorayError(f"the cluster has no room for {replicas} ranks")


def controller_of_actors(config):
    """For a real Ray Serve: scripted rank actors that take 10 ms a step."""
    import ray

    sys.setswitchinterval(0.0005)
    actor = ray.remote(num_cpus=0)(ScriptedRank)
    ranks = {rank: actor.remote(lambda request, output: 97, 0.01) for rank in range(config.data_parallel_size)}
    return ScriptedController(model_info(), ranks)
