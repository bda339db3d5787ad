"""The choice of kernel for a dense projection on a GPU, and the call into csrc/dense/dense.cu."""

from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from dataclasses import replace

import torch
from torch import Tensor

from moray.kernels import hopper
from moray.kernels.dense import gemm as dense_gemm
from moray.kernels.dense import rows
from moray.kernels.dense.int4 import INT4_TOKENS, ThinInt4
from moray.kernels.dense.tiled import Tiled
from moray.kernels.dense.twins import Projector
from moray.kernels.operands import aligned
from moray.kernels.quantise import dequantise
from moray.quant.matrix import BlockMatrix, Matrix, Weight
from moray.quant.rows import Activations, Fp8Rows, InputFormat
from moray.quant.tensor import Format

THIN_TOKENS, THIN_PLAIN_TOKENS, THIN_HEAD_TOKENS = 64, 8, 2
"""The most that `Thin` takes: over FP8 weights, bfloat16 ones, and an LM head. Each of its blocks reads all tokens."""
THIN_PLAIN_COLS = 4096
"""`Thin` fetches longer rows of bfloat16 in pieces, one after the other. For a large matrix, `Tiled` is quicker."""
TILED_TOKENS, TILED_HEAD_TOKENS, HEAD_BYTES = 64, 256, 256 << 20
"""Beyond these, cuBLAS is quicker on bfloat16. The second is for weights as large as an LM head."""
FUSED_TOKENS, FUSED_BYTES = 128, 24 << 20
"""Other quantised weights are widened into scratch memory: it stays in L2, or many tokens repay it."""
WARM_UP_SIZES = (1, 9, THIN_TOKENS + 1, 513)
"""One token count for each kernel that may have to be compiled."""


class GpuProjector(Projector):
    def __init__(self, device: torch.device, deterministic: bool) -> None:
        super().__init__(deterministic)
        self._thin = Thin(device) if hopper.is_hopper(device) and not deterministic else None
        self._tiled = Tiled(device, deterministic) if hopper.is_hopper(device) else None
        self._device = device
        self._int4: ThinInt4 | None = None  # compiled only for a model that has such weights

    def pack(self, weight: Matrix, takes: InputFormat, dtype: torch.dtype) -> Weight:
        if weight.zeros is not None and weight.scales is not None:
            if self._thin and not self._int4:
                self._int4 = ThinInt4(self._device)
            return replace(weight, scales=weight.scales.to(dtype))
        if self._tiled and takes.quantised and Tiled.takes(weight.codes):
            return BlockMatrix.of(weight) or weight
        return weight

    def __call__(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None = None, live: Tensor | None = None
    ) -> Tensor:
        assert isinstance(weight, Matrix)
        tokens, x = x.shape[0], aligned(x)
        out = x.new_empty(tokens, weight.rows) if out is None else out
        if not tokens:
            return out
        if self._thin and tokens <= _thin_tokens(weight) and Thin.takes(weight):
            self._thin(x, weight, bias, out)
        elif self._int4 and tokens <= INT4_TOKENS and ThinInt4.takes(weight):
            self._int4(x, weight, bias, out)
        elif self.deterministic or (weight.quantised and _fuses(tokens, weight)):
            # Without a split sum, the wide tiles of `Tiled` would leave most SMs idle while decoding.
            dense_gemm.gemm(x, weight, bias, out)
        elif not weight.quantised:
            most = TILED_HEAD_TOKENS if weight.codes.nbytes > HEAD_BYTES else TILED_TOKENS
            self._plain(x, weight, bias, out, live, tiled=tokens <= most or live is not None)
        else:
            # `Tiled` would fetch these weights before they are written, unless it has to wait for `live`.
            self._plain(x, Matrix.plain(dense_gemm.widen(weight, x.dtype)), bias, out, live, tiled=live is not None)
        return out

    def _plain(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, live: Tensor | None, *, tiled: bool
    ) -> None:
        if self._tiled and tiled and Tiled.takes(weight.codes):
            self._tiled(x, weight, bias, out, live)
        elif bias is None:
            torch.mm(x, weight.codes.T, out=out)
        else:
            torch.addmm(bias, x, weight.codes.T, out=out)

    def scaled(self, x: Fp8Rows, weight: Weight, bias: Tensor | None, out: Tensor, live: Tensor | None) -> None:
        if self._tiled and isinstance(weight, BlockMatrix):
            self._tiled(x, weight, bias, out, live)
        else:
            self(dequantise(x.as_tensor(), out.dtype), weight, bias, out, live)

    def gated(self, x: Activations, weight: Weight, bias: Tensor | None, to: InputFormat) -> Activations | None:
        fits = isinstance(weight, BlockMatrix) and bias is None and to.format is Format.FP8_GROUP
        if not (self._tiled and fits and len(x)):
            return None
        plan = self._tiled.gated_plan(len(x), weight)
        if plan is None:
            return None
        out = Fp8Rows.empty(len(x), weight.rows // 2, to.format, weight.codes.device)
        self._tiled(x, weight, None, out, plan=plan)
        return out

    def block_diagonal(self, weight: Weight, parts: int) -> Callable[[Activations, Tensor], None] | None:
        tiled, whole_tiles = self._tiled, weight.rows % (128 * parts) == 0 and weight.cols % 128 == 0
        if not (tiled and whole_tiles and (isinstance(weight, BlockMatrix) or not weight.quantised)):
            return None
        return lambda x, out: tiled(x, weight, None, out, parts=parts)

    def quantise(self, x: Tensor, to: InputFormat, live: Tensor | None = None) -> Activations:
        return rows.quantise(x, to, live)

    def swiglu(self, gate_up: Tensor, to: InputFormat, clamp: float | None = None) -> Activations:
        return rows.swiglu(gate_up, to, clamp)


def _thin_tokens(weight: Matrix) -> int:
    if weight.quantised:
        return THIN_TOKENS
    if not Tiled.takes(weight.codes):
        return THIN_PLAIN_TOKENS
    if weight.codes.nbytes > HEAD_BYTES:
        return THIN_HEAD_TOKENS
    in_pieces = weight.cols > THIN_PLAIN_COLS and weight.codes.nbytes > FUSED_BYTES
    return 0 if in_pieces else THIN_PLAIN_TOKENS


def _fuses(tokens: int, weight: Matrix) -> bool:
    """On INT4, the Triton GEMM takes twice as long as widening and cuBLAS."""
    return tokens <= FUSED_TOKENS and weight.codes.nbytes > FUSED_BYTES and weight.zeros is None


class Thin:
    """For few tokens, at the speed of the memory."""

    def __init__(self, device: torch.device) -> None:
        self._processors = hopper.processors(device)
        self._launch = hopper.open_library("dense/dense.cu", (), device).moray_dense
        self._launch.restype, self._launch.argtypes = c_char_p, [*[c_void_p] * 7, *[c_int] * 5]

    @staticmethod
    def takes(weight: Matrix) -> bool:
        whole_steps = weight.cols * weight.bits % 1024 == 0
        return whole_steps and weight.bits >= 8 and (weight.scales is None or weight.grain == 128)

    def __call__(self, x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor) -> None:
        pointers = map(hopper.address, (weight.codes, weight.scales, weight.factors, bias, x, out))
        sizes = weight.rows, weight.cols, x.shape[0], weight.quantised, self._processors
        hopper.check(self._launch(*pointers, hopper.stream(x.device), *sizes))
