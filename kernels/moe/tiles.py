"""Which Hopper kernel runs, with which tiles: rules for any shape, from measurements on an H100 and an H200."""

import math
from dataclasses import dataclass, replace

from moray.quant.tensor import FP4, FP8, GRAINS, INT4, UINT4, Format

MAX_SLOTS = 512
MOST_PAIRS = 65_536
"""Of a token-major batch that run at once. Scratch memory holds a result for each."""
ROUTER_TOKENS = 256
"""The most that the CUDA router takes, unless it must be deterministic. The Triton one is quicker with more."""
ROUTER_CLUSTER_TOKENS = 1536
"""The most that the CUDA router takes in one launch."""
ROUTER_NARROW_TOKENS = 2048
"""The most for which the Triton router has tiles of 16 tokens, so that every multiprocessor gets one."""
LIGHT_PAIRS = 24
"""The most pairs a slot, on average, that a `light_variant` takes."""
_IN_FLIGHT = {"BF16": (12, 13), "FP8": (20, 8), "MXFP4": (12, 13), "NVFP4": (12, 13), "INT4": (12, 13)}
"""MiB of weights that all the blocks of each single-pair GEMM hold between them."""
MOST_MATES, _WARP_LANES = 4, 32
_MATES_BYTES = 24 << 10
"""Of the rows in one block of a single-pair GEMM. With more, fewer blocks would fit an SM."""
_PREFETCH = 64 << 10
"""Bytes that each block of the second grouped GEMM asks L2 for, beyond its stages, while it waits for the first."""


@dataclass(frozen=True)
class Variant:
    """One build of csrc/moe/experts.cu."""

    weights: str
    fp8_input: bool
    tokens: int
    """The most pairs in a job of the grouped kernel: as many as the registers hold."""
    steps: int
    """In a stage of that kernel, for jobs of 32 pairs or fewer."""
    step_groups: int = 0
    """Of INT4. A group that is wider than a step has its scale in each."""
    zero_points: bool = False
    occupancy: int = 1
    """Blocks of the grouped kernel on an SM."""

    @property
    def defines(self) -> tuple[str, ...]:
        values = {"WEIGHTS": self.weights, "FP8_INPUT": int(self.fp8_input), "TOKENS": self.tokens, "STEPS": self.steps}
        values["BLOCK_SCALED"] = int(self.weights == "FP8")
        values |= {"STEP_GROUPS": self.step_groups, "ZERO_POINTS": int(self.zero_points)}
        values["OCCUPANCY"] = self.occupancy
        return tuple(f"MORAY_{name}={value}" for name, value in values.items())

    @property
    def step_cols(self) -> int:
        return 128 if self.fp8_input else 64

    @property
    def unit_bytes(self) -> int:
        if self.weights == "INT4":
            return 32 * self.step_cols + self.step_groups * (64 * 2 + 32 * self.zero_points)
        grain = {"MXFP4": 32, "NVFP4": 16}.get(self.weights)
        return 64 * 128 if grain is None else 32 * self.step_cols + 64 * self.step_cols // grain

    def single_stages(self, gemm: int, blocks: int, steps: int) -> int:
        """Deep enough to keep memory busy, and shallow enough for both GEMMs to be resident at once."""
        each = 4 if self.weights in ("MXFP4", "NVFP4", "INT4") and not self.fp8_input else 2
        wanted = round((_IN_FLIGHT[self.weights][gemm] << 20) / (blocks * each * self.unit_bytes))
        return max(2, min(wanted, steps // each + steps % each, (96 << 10) // (each * self.unit_bytes)))

    def most_mates(self, pairs: int, top_k: int, steps: int) -> int:
        """The pairs of one slot that share a block of a single-pair GEMM. One warp's vote finds them.

        Few pairs have deep stages, which leave no room for more rows.
        """
        if self.fp8_input or self.weights not in ("MXFP4", "NVFP4", "INT4") or pairs > _WARP_LANES:
            return 1
        wanted = min(pairs // top_k, pairs // 4)
        return max(1, min(wanted, _MATES_BYTES // (128 * steps), MOST_MATES))

    def cluster(self, bands: int) -> int:
        """Of the grouped kernel. Two blocks that share FP8 weights go through four bands at a time."""
        return 2 if self.weights == "FP8" and bands % 4 == 0 else 1

    def prefetch_steps(self) -> int:
        return _PREFETCH // (4 * self.unit_bytes) if self.occupancy == 1 else 0


def choose_variant(weights: Format, activations: Format) -> Variant | None:
    """None for the pairings that only the Triton kernels take."""
    if weights is Format.PLAIN and activations is Format.PLAIN:
        return Variant("BF16", False, 160, 1)
    if weights in FP8 and weights is not Format.FP8_GROUP and activations in (Format.FP8_ROW, Format.FP8_GROUP):
        return Variant("FP8", True, 128, 1)
    if weights in FP4 and activations in (Format.PLAIN, Format.FP8_ROW):
        return Variant(weights.name, activations is Format.FP8_ROW, 160, 4 if activations is Format.PLAIN else 1)
    if weights in INT4 and activations is Format.PLAIN:
        return Variant("INT4", False, 160, 4, 2 if GRAINS[weights][1] == 32 else 1, weights in UINT4)
    return None


def light_variant(variant: Variant, hidden: int) -> Variant | None:
    """A second build, for steps with few pairs a slot. It takes the same weights and gives the same bits.

    Its jobs are so narrow that two blocks fit an SM, and one unpacks weights while the other waits. That has been
    measured only for MXFP4 on the FP8 cores, with rows of 4,096 columns.
    """
    if variant.weights == "MXFP4" and variant.fp8_input and hidden >= 4096:
        return replace(variant, tokens=32, occupancy=2)
    return None


def router_obstacle(experts: int, hidden: int, top_k: int, rule: str, drops_groups: bool) -> str | None:
    """Why csrc/moe/router.cu does not take such a router, so that the Triton one must."""
    if experts > 512 or top_k > 32 or hidden % 32:
        return "it takes at most 32 of 512 experts, and a hidden size that is a multiple of 32"
    if drops_groups and rule != "grouped":
        return "it ranks groups by their two best experts, and this model by their best one"
    return None


def slice_rows(rows: int, top_k: int) -> int:
    """Equal slices of at most MOST_PAIRS. Multiples of four rows keep each slice's routes aligned."""
    fours = math.ceil(rows / 4)
    slices = math.ceil(fours / max(1, MOST_PAIRS // (4 * top_k)))
    return 4 * math.ceil(fours / slices)


def runs_singly(pairs: int, slots: int, most_mates: int) -> bool:
    """While a slot seldom has more pairs than one block takes, grouping them costs more than it saves."""
    return pairs <= min(max(8, slots if most_mates == MOST_MATES else slots // 2), 64)
