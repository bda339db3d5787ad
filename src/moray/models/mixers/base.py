"""What every mixer offers. Under tensor parallelism each rank has some of its heads, and yields a partial sum."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from moray.attention.cache import AttentionSpec, StepAttention
from moray.attention.state import StateSpec, StepStates
from moray.comm.tensor_parallel import SingleRank, TPGroup
from moray.kernels.dense.twins import Normed
from moray.models.loader.parts import LayerWeights, Parts
from moray.quant.rows import InputFormat

WHOLE, PLAIN = SingleRank(), InputFormat()


class MixerInputs(NamedTuple):
    """What the mixers need of one step, besides its rows."""

    rotations: Tensor  # RoPE's table: float32 [rows, cos or sin, pairs]
    slot_mapping: Tensor  # int32 [KV cache groups, rows]
    attention: StepAttention
    query_scales: Tensor | None = None  # [rows, 1, 1], for NoPE layers
    states: StepStates | None = None
    tp_group: TPGroup = WHOLE


class Mixer(Protocol):
    """One rank's share, on its device."""

    @property
    def takes(self) -> InputFormat:
        """The format in which the norm before it should leave the rows."""

    @property
    def takes_plain(self) -> bool:
        """Whether it also needs them unquantised."""

    def __call__(self, x: Normed, step: MixerInputs) -> Tensor: ...


class MixerTensors(NamedTuple):
    """A mixer's tensors in the checkpoint, with their shapes. The names are within `module`."""

    module: str
    projections: Mapping[str, tuple[int, int]]  # in whatever format the checkpoint has them
    biased: Collection[str] = ()  # the projections with a bias
    norms: Mapping[str, int] = {}  # RMS norms like those of the layer
    others: Mapping[str, tuple[int, ...]] = {}  # by their full names, and read as they are


class MixerSpec(Protocol):
    """A mixer as config.json describes it."""

    @property
    def cache(self) -> AttentionSpec | StateSpec:
        """For this layer alone: pages that grow with a sequence, or a state of a fixed size."""

    @property
    def layer_type(self) -> str:
        """As in config.json's `layer_types`."""

    @property
    def rotary_dim(self) -> int:
        """The columns of a head that the model's RoPE table must cover."""

    def tensors(self, hidden: int) -> MixerTensors: ...

    def build(self, stored: LayerWeights, parts: Parts, index: int) -> Mixer:
        """`index` counts the earlier layers with its kind of cache."""
