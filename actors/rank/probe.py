"""A first step, which shows whether the model can give any token at all."""

import secrets

from moray.messages.requests import Output, Request
from moray.messages.sampling import SamplingParams

PROBE_CLIENT = "probe"
PROBES = 4
"""Some checkpoints have NaN in the embeddings of unused tokens, so one failure proves nothing."""


def probe_requests(vocab_size: int) -> list[Request]:
    """Prompts of one token, which leave nothing in the prefix cache."""
    tokens = [vocab_size * number // (PROBES + 1) for number in range(1, PROBES + 1)]
    params = SamplingParams(temperature=0)
    return [Request(f"probe-{secrets.token_hex(6)}", [token], 1, 1, 0, frozenset(), params) for token in tokens]


def probe_failure(outputs: list[Output]) -> str | None:
    if any(output.finish != "error" for output in outputs):
        return None
    return f"the model fails every prompt ({outputs[0].error}); look for NaN or infinity in the checkpoint's weights"
