"""DeepSeek's sparse attention (DSA): MLA over the tokens that a small indexer scores highest."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moray.attention.cache import AttentionSpec, Sparsity
from moray.attention.sparse import SparseStep
from moray.errors import MorayError
from moray.kernels.dense.twins import Normed
from moray.kernels.mla.twins import LatentOps
from moray.kernels.sparse.operands import GPU_INDEX_HEADS, GPU_KEY_DIM
from moray.models.layers.linear import Linear
from moray.models.loader.parts import LayerWeights, Parts
from moray.models.mixers.base import PLAIN, MixerInputs, MixerTensors
from moray.models.mixers.mla import LatentAttention, MlaSpec
from moray.quant.rows import Activations

_NORM = ("weight", "bias")


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    sparsity: Sparsity
    rope_interleave: bool

    def check_for_gpus(self) -> None:
        if self.heads not in GPU_INDEX_HEADS or self.sparsity.key_dim != GPU_KEY_DIM:
            raise MorayError(
                f"an indexer on GPUs has one of {GPU_INDEX_HEADS} heads of size {GPU_KEY_DIM}, "
                f"not {self.heads} of size {self.sparsity.key_dim}"
            )

    def tensors(self, hidden: int, q_lora_rank: int) -> MixerTensors:
        dim = self.sparsity.key_dim
        shapes = {"wq_b": (self.heads * dim, q_lora_rank), "wk": (dim, hidden), "weights_proj": (self.heads, hidden)}
        projections = {f"indexer.{name}": shape for name, shape in shapes.items()}
        return MixerTensors("self_attn", projections, others={f"indexer.k_norm.{part}": (dim,) for part in _NORM})

    def build(self, stored: LayerWeights, parts: Parts, index: int, rotary_dim: int, ops: LatentOps) -> "Indexer":
        """Whole on every rank. A head's rotated columns are stored first; the kernels want them last, and in pairs."""
        rotated, rest = torch.arange(self.sparsity.key_dim).tensor_split([rotary_dim])
        order = torch.cat([rest, rotated if self.rope_interleave else rotated.view(2, -1).T.flatten()])

        def reordered(rows: Tensor) -> Tensor:
            return torch.unflatten(rows, 0, (-1, len(order)))[:, order.to(rows.device)].flatten(0, 1)

        def linear(name: str, *, by_head: bool) -> Linear:
            weight = parts.matrix(stored, name)
            return parts.linear(weight.map(reordered) if by_head else weight, None, parts.input_scale(stored, name))

        norm = torch.stack([reordered(stored.vectors[f"indexer.k_norm.{part}"].float()) for part in _NORM])
        return Indexer(
            index,
            wq_b=linear("indexer.wq_b", by_head=True),
            wk=linear("indexer.wk", by_head=True),
            weights_proj=linear("indexer.weights_proj", by_head=False),
            k_norm=parts.own(norm, torch.float32),
            ops=ops,
        )


@dataclass(frozen=True)
class Indexer:
    """The reference scales all scores by constants, which change no choice and are left out."""

    index: int
    wq_b: Linear
    wk: Linear
    weights_proj: Linear
    k_norm: Tensor
    ops: LatentOps

    def __call__(self, x: Tensor, for_keys: Activations, q_latents: Activations, step: MixerInputs) -> None:
        """`for_keys` is `x`, perhaps in the format that `wk` takes."""
        attention = step.attention
        assert isinstance(attention, SparseStep)
        attention.store_keys(self.index, self.wk(for_keys), self.k_norm, step.rotations, step.slot_mapping)
        queries = self.wq_b(q_latents).view(len(x), -1, self.k_norm.shape[1])
        self.ops.rotate(queries, step.rotations)
        attention.choose(self.index, queries, self.weights_proj(x))


@dataclass(frozen=True)
class SparseMlaSpec(MlaSpec):
    indexer: IndexerSpec
    own_indexer: int | None
    """Its place among the model's indexers. None if the layer has none, and reuses the latest one's choice."""

    @property
    def cache(self) -> AttentionSpec:
        return replace(super().cache, sparsity=self.indexer.sparsity, indexers=int(self.own_indexer is not None))

    def tensors(self, hidden: int) -> MixerTensors:
        mla = super().tensors(hidden)
        if self.own_indexer is None:
            return mla
        indexer = self.indexer.tensors(hidden, self.q_lora_rank)
        return mla._replace(projections={**mla.projections, **indexer.projections}, others=indexer.others)

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> LatentAttention:
        mla = super().build(stored, parts, index)
        if self.own_indexer is None:
            return mla
        indexer = self.indexer.build(stored, parts, self.own_indexer, self.qk_rope_head_dim, mla.core.ops)
        return IndexedAttention(**vars(mla), indexer=indexer)


@dataclass(frozen=True)
class IndexedAttention(LatentAttention):
    indexer: Indexer
    takes_plain = True

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor:
        attention, core, indexer = step.attention, self.core, self.indexer
        assert x.plain is not None and isinstance(attention, SparseStep)
        cache = attention.latents(core), step.slot_mapping[0]
        shared_format = self.q_b_proj.takes if _share_input(self.q_b_proj, indexer.wq_b) else PLAIN
        q_latents = core.ops.normalise(self.qkv_a_proj(x.rows), self.norms, step.rotations, shared_format, cache)
        indexer(x.plain, x.rows if _share_input(self.qkv_a_proj, indexer.wk) else x.plain, q_latents, step)
        q = self.q_b_proj(q_latents).view(len(x.plain), len(core.weights.codes), -1)
        return self.o_proj(attention.attend(core, q, step.rotations, self.o_proj.takes))


def _share_input(one: Linear, other: Linear) -> bool:
    """Whether it can be quantised once for both."""
    return one.takes.format is other.takes.format and one.takes.scale is None
