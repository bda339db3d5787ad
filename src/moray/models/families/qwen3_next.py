"""Qwen3-Next: three gated delta nets to each layer of gated attention, and a gated shared expert."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from moray.attention.state import StateSpec
from moray.errors import MorayError
from moray.models.families.base import Family, read_expert
from moray.models.families.qwen3 import Qwen3Config
from moray.models.mixers.base import MixerSpec
from moray.models.mixers.delta_net import DeltaNetSpec
from moray.models.spec import PARTIAL_ROTARY_FACTOR, ModelSpec


class Qwen3NextConfig(Qwen3Config):
    head_dim: PositiveInt = 256
    partial_rotary_factor: PositiveFloat = Field(0.25, validation_alias=PARTIAL_ROTARY_FACTOR)
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    norm_topk_prob: bool = True

    def hybrid(self, *, by_key_head: bool) -> ModelSpec:
        key_heads, value_heads = self.linear_num_key_heads, self.linear_num_value_heads
        if value_heads % key_heads:
            raise MorayError(f"config.json: {value_heads} value heads over {key_heads} key heads is not a valid shape")
        state = StateSpec(
            layers=1,
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )
        linear: MixerSpec = DeltaNetSpec(state, self.rms_norm_eps, by_key_head)
        full = self.gqa(qk_norm="learned", partial_rotary_factor=self.partial_rotary_factor, output_gate=True)
        if self.layer_types is None:
            is_full = [(layer + 1) % self.full_attention_interval == 0 for layer in range(self.num_hidden_layers)]
        else:
            is_full = [kind == "full_attention" for kind in self.layer_types]
        return self.spec(
            mixers=[full if attends else linear for attends in is_full],
            routing=self.routing(),
            experts=self.experts(self.moe_intermediate_size),
            shared_intermediate_size=self.shared_expert_intermediate_size,
            zero_centred_norms=True,
        )


def spec(values: dict[str, Any]) -> ModelSpec:
    return Qwen3NextConfig.model_validate(values).hybrid(by_key_head=True)


FAMILY = Family(
    architectures=("Qwen3NextForCausalLM",),
    config=Qwen3NextConfig,
    spec=spec,
    expert=read_expert,
    shared_expert="shared_expert",
    shared_expert_gate="shared_expert_gate",
    # The first is of the dense layers that it lacks. A state is float32, whatever the second says.
    harmless_keys="intermediate_size mamba_ssm_dtype mtp_.* num_nextn_predict_layers",
    # The second gate is that of a gated delta net's norm.
    implied_keys={"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    harmless_tensors=lambda *_: ("mtp.",),
)
