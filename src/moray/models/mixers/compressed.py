"""DeepSeek-V4's attention: one key a token, which is also the value, for all heads; and a grouped, low-rank output.

Besides its window, a layer may attend to entries that a compressor pools from groups of tokens: to all of them, or to
those that an indexer scores highest. The indexer's keys come from a compressor of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moray.attention.cache import Heads, Sparsity
from moray.attention.compressed import CompressedStep
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.errors import MorayError
from moray.kernels.compressed.operands import GPU_HEAD_DIM, OVERLAPPING, Compressor
from moray.kernels.dense.twins import Normed
from moray.models.layers.linear import GroupedLinear, Linear
from moray.models.layers.rope import Rope
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.mixers.base import MixerInputs, MixerTensors
from moray.models.mixers.sparse_mla import IndexerSpec
from moray.quant.matrix import Matrix
from moray.quant.rows import InputFormat

LAYER_TYPES = {0: "sliding_attention", OVERLAPPING: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
"""By the tokens to an entry."""


@dataclass(frozen=True)
class CompressedSpec:
    heads: int
    head_dim: int
    rotary_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    window: int
    ratio: int
    index_heads: int
    index: Sparsity
    eps: float
    rope: Rope
    rope_table: int
    """The place of `rope` among the model's."""
    lasting_window: bool = False

    @property
    def cache(self) -> CompressedCacheSpec:
        dim = self.head_dim
        return CompressedCacheSpec(
            self.heads,
            1,
            dim,
            dim**-0.5,
            (self.window,),
            ratios=(self.ratio,),
            index=self.index,
            lasting_window=self.lasting_window,
        )

    @property
    def layer_type(self) -> str:
        return LAYER_TYPES[self.ratio]

    @property
    def _compressors(self) -> dict[str, int]:
        """With their widths."""
        widths = {"compressor": self.head_dim} if self.ratio else {}
        return widths | {"indexer": self.index.key_dim} if self.ratio == OVERLAPPING else widths

    def check(self, tp_size: int, *, gpu: bool) -> None:
        if self.o_groups % tp_size:
            raise MorayError(f"--tensor-parallel-size {tp_size} does not divide {self.o_groups} groups of heads evenly")
        if gpu and (self.head_dim, self.rotary_dim) != (GPU_HEAD_DIM, 64):
            raise MorayError(
                f"compressed attention on GPUs takes heads of size {GPU_HEAD_DIM} of which 64 columns rotate, "
                f"not {self.rotary_dim} of {self.head_dim}"
            )
        if gpu:
            IndexerSpec(self.index_heads, self.index, True).check_for_gpus()

    def tensors(self, hidden: int) -> MixerTensors:
        queries, ranks = self.heads * self.head_dim, self.o_groups * self.o_lora_rank
        projections = {
            "wq_a": (self.q_lora_rank, hidden),
            "wq_b": (queries, self.q_lora_rank),
            "wkv": (self.head_dim, hidden),
            "wo_a": (ranks, queries // self.o_groups),
            "wo_b": (hidden, ranks),
        }
        norms = {"q_norm": self.q_lora_rank, "kv_norm": self.head_dim}
        others: dict[str, tuple[int, ...]] = {"attn_sink": (self.heads,)}
        for name, width in self._compressors.items():
            columns = 2 * width if self.ratio == OVERLAPPING else width
            projections[f"{name}.wkv"] = projections[f"{name}.wgate"] = columns, hidden
            norms[f"{name}.kv_norm"], others[f"{name}.ape"] = width, (self.ratio, columns)
        if self.ratio == OVERLAPPING:
            projections["indexer.wq_b"] = self.index_heads * self.index.key_dim, self.q_lora_rank
            projections["indexer.weights_proj"] = self.index_heads, hidden
        return MixerTensors("self_attn", projections, norms=norms, others=others)

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> "CompressedMixer":
        """The TP group splits the groups of heads. Each rank has all the keys, the compressors and the indexer."""

        def matrix(name: str) -> Matrix:
            weight = parts.matrix(stored, name)
            return weight.map(parts.own_heads) if name in ("wq_b", "wo_a") else weight

        def joined(*names: str) -> Linear:
            return parts.linear(parts.join(*map(matrix, names)), None, parts.input_scale(stored, *names))

        def vector(name: str) -> Tensor:
            return parts.own(stored.vectors[name], torch.float32)

        indexed, frequencies = self.ratio == OVERLAPPING, self.rope.frequencies(self.rotary_dim).to(parts.device)
        inputs = [f"{name}.{part}" for name in self._compressors for part in ("wkv", "wgate")]
        groups = self.o_groups // parts.tp_size
        return CompressedMixer(
            self,
            index,
            latents=joined("wq_a", "wkv", *inputs, *["indexer.weights_proj"] * indexed),
            queries=joined("wq_b", *["indexer.wq_b"] * indexed),
            wo_a=parts.grouped_linear(matrix("wo_a"), groups, parts.input_scale(stored, "wo_a")),
            wo_b=parts.output(stored, "wo_b"),
            gains=(vector("q_norm"), vector("kv_norm")),
            sinks=parts.own(parts.own_heads(stored.vectors["attn_sink"]), torch.float32),
            compressors=[
                Compressor(vector(f"{name}.ape"), vector(f"{name}.kv_norm"), frequencies) for name in self._compressors
            ],
        )


@dataclass(frozen=True)
class CompressedMixer:
    """The reference scales all the indexer's scores by constants, which change no choice and are left out."""

    spec: CompressedSpec
    index: int
    latents: Linear
    """The query's, the key, the compressors' inputs, and the indexer's weight for each head. Those last are published
    in 16 bits, so the first two are widened to join them."""
    queries: Linear
    """Attention's, and then the indexer's."""
    wo_a: GroupedLinear
    wo_b: Linear
    gains: tuple[Tensor, Tensor]
    sinks: Tensor
    compressors: list[Compressor]
    takes_plain = False

    @property
    def takes(self) -> InputFormat:
        return self.latents.takes

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor:
        spec, attention = self.spec, step.attention
        assert isinstance(attention, CompressedStep)
        ops, cache = attention.backend.ops, attention.backend.layers[self.index]
        rotations = step.rotations.split(spec.rotary_dim // 2, 2)[spec.rope_table]
        latents = self.latents(x.rows)
        normed = ops.store(latents, self.gains, spec.eps, rotations, cache, step.slot_mapping, self.queries.takes)
        pooled = ops.pool(self.compressors, cache.inputs, attention.pages) if cache.inputs else None
        queries, rest = self.queries(normed).tensor_split([len(self.sinks) * spec.head_dim], 1)
        index_queries = rest.view(len(rest), spec.index_heads, -1) if cache.keys else None
        if pooled is not None:
            ops.store_entries(pooled, self.compressors, spec.eps, cache, attention.pages, index_queries, rotations)
        if cache.keys and index_queries is not None:
            attention.choose(cache.keys, index_queries, latents[:, -spec.index_heads :])
        heads = Heads(eps=spec.eps, rotations=rotations, sinks=self.sinks)
        results = attention.attend(self.index, queries.view(len(queries), -1, spec.head_dim), heads, self.wo_a.takes)
        del queries, rest, index_queries
        return self.wo_b(self.wo_a(results))
