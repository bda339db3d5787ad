"""The shapes of work that the engine and the server are timed on."""

import json
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from moray.errors import MorayError
from moray.messages.sampling import SamplingParams

WORKLOADS = {"single": "1x128/512", "batch32": "32x128/512", "saturated": "256x512/512", "prefill": "64x4096/1"}
R1_WORKLOADS = (
    "1x128/256",
    "32x1024/129,decode=true",
    "128x1024/129,decode=true",
    "128x4096/129,decode=true",
    "16x4096/1",
    "1x32768/1",
    "256x~700/~150",
)
USUAL = "temperature=0.6,top_p=0.95,top_k=20"
"""What Qwen3's checkpoints ask for."""
SAMPLING_WORKLOADS = (
    f"1x128/256,{USUAL}",
    f"32x128/256,{USUAL}",
    f"32x128/256,{USUAL},presence_penalty=1.5",
    "256x64/192,top_p=0.9",
    "32x128/256,logprobs=5",
)
SUITES = {"r1": R1_WORKLOADS, "sampling": SAMPLING_WORKLOADS}
NAMES = ", ".join([*WORKLOADS, *SUITES])
WORKLOAD_HELP = (
    f"{NAMES}, or REQUESTSxPROMPT/OUTPUT[,FIELD=VALUE...] such as 64x~700/~150,top_k=20, "
    "where ~ makes the lengths ragged; may be repeated. Default: the first four"
)
FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logprobs",
    "prompt_logprobs",
)
"""The sampling fields that leave the number of tokens alone."""
SIGMA, LONGEST = 0.8, 6
"""Of a ragged length: the standard deviation of its logarithm, and the most times its median that it may be."""


class Lengths(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True)
class Workload:
    requests: list[Lengths]
    sampling: dict[str, Any] = field(default_factory=dict)
    decode: bool = False
    """The first token of each request, and the time that it takes, do not count."""

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt for request in self.requests)

    @property
    def output_tokens(self) -> int:
        return sum(request.output for request in self.requests)

    @property
    def only_prompts(self) -> bool:
        """Then its rate counts prompt tokens."""
        return self.output_tokens == len(self.requests)

    def cut(self, most_output: int) -> "Workload":
        return replace(self, requests=[Lengths(prompt, min(output, most_output)) for prompt, output in self.requests])


def read_workloads(names: Iterable[str] | None) -> dict[str, Workload]:
    texts = [text for name in names or WORKLOADS for text in SUITES.get(name, [name])]
    return {text: read_workload(text) for text in texts}


def longest_request(workloads: dict[str, Workload]) -> int:
    """Its prompt and output tokens."""
    return max(sum(request) for workload in workloads.values() for request in workload.requests)


def read_workload(text: str) -> Workload:
    name, *options = text.split(",")
    shape = WORKLOADS.get(name, name)
    if not (sizes := re.fullmatch(r"([1-9]\d*)x(~?[1-9]\d*)/(~?[1-9]\d*)", shape)):
        raise MorayError(f"--workload {text} is neither one of {NAMES} nor like 32x128/512")
    count, prompt, output = sizes.groups()
    rng = random.Random(shape)  # the same shape has the same lengths in every run
    requests = [Lengths(_length(prompt, rng), _length(output, rng)) for _ in range(int(count))]

    sampling = _read_options(text, options)
    decode = sampling.pop("decode", False)
    if not isinstance(decode, bool):
        raise MorayError(f"--workload {text}: decode is true or false")
    if decode and output == "1":
        raise MorayError(f"--workload {text}: decode=true needs more than one output token")
    try:
        SamplingParams.model_validate(sampling, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise MorayError(f"--workload {text}: {first['loc'][0]}: {first['msg']}") from None
    return Workload(requests, sampling, decode)


def _length(size: str, rng: random.Random) -> int:
    if not size.startswith("~"):
        return int(size)
    return max(2, round(int(size[1:]) * min(LONGEST, rng.lognormvariate(0, SIGMA))))


def _read_options(text: str, options: list[str]) -> dict[str, Any]:
    values = {}
    for option in options:
        name, _, value = option.partition("=")
        if name not in ("decode", *FIELDS):
            raise MorayError(f"--workload {text}: {name!r} is none of decode, {', '.join(FIELDS)}")
        try:
            values[name] = json.loads(value)
        except ValueError:
            raise MorayError(f"--workload {text}: {name} needs a number, true or false after =") from None
    return values
