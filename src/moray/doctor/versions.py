"""The supported set of versions, and what is installed outside it. Imports none of the libraries that it names."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata, resources

CPU_SET = ("torch", "ray")
GPU_SET = (
    *CPU_SET,
    "triton",
    "nvidia-nccl-cu13",
    "nvidia-nvshmem-cu13",
    "nvshmem4py-cu13",
    "flashinfer-python",
    "sgl-deep-ep",
)


def installed() -> dict[str, str]:
    """Versions by distribution name: of the set, Moray and transformers. Those that are absent are left out."""
    versions = {}
    for name in ("moray-serve", *GPU_SET, "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def outside_the_set(installed: Mapping[str, str], *, cuda: bool) -> dict[str, str]:
    """The supported version of each distribution that is installed at another. A tag such as +cpu is ignored."""
    constraints = resources.files("moray").joinpath("constraints.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", constraints, re.MULTILINE))
    return {
        name: pins[name]
        for name in (GPU_SET if cuda else CPU_SET)
        if name in installed and installed[name].partition("+")[0] != pins[name]
    }
