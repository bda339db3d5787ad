"""The shapes of work that the engine and the server are timed on."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from moray.errors import MorayError


class Workload(NamedTuple):
    requests: int
    prompt: int
    output: int

    @property
    def counted(self) -> int:
        """Output tokens, or prompt tokens where there is next to no output."""
        return self.requests * (self.output if self.output > 1 else self.prompt)


WORKLOADS = {
    "single": Workload(1, 128, 512),
    "batch32": Workload(32, 128, 512),
    "saturated": Workload(256, 512, 512),
    "prefill": Workload(64, 4096, 1),
}
WORKLOAD_HELP = f"{', '.join(WORKLOADS)}, or REQUESTSxPROMPT/OUTPUT; may be repeated. Default: the first four"


def read_workloads(names: Iterable[str] | None) -> dict[str, Workload]:
    workloads = {}
    for name in names or WORKLOADS:
        if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)/([1-9]\d*)", name):
            workloads[name] = Workload(*map(int, sizes.groups()))
        elif name in WORKLOADS:
            workloads[name] = WORKLOADS[name]
        else:
            raise MorayError(f"--workload {name} is neither one of {', '.join(WORKLOADS)} nor like 32x128/512")
    return workloads
