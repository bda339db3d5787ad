"""Qwen3.5, 3.6 and 3.8: Qwen3-Next's layers inside a vision model, of which only the text is served."""

from dataclasses import replace
from typing import Any, Literal

from moray.errors import MorayError
from moray.models.families import qwen3_next
from moray.models.spec import ModelSpec, text_model


class Qwen35Config(qwen3_next.Qwen3NextConfig):
    norm_topk_prob: Literal[True] = True


def spec(values: dict[str, Any]) -> ModelSpec:
    text = text_model(values)
    if text["model_type"] not in ("qwen3_5_moe", "qwen3_5_moe_text"):
        raise MorayError(f"config.json: qwen3_5_moe is not supported around model_type {text['model_type']!r}")
    return Qwen35Config.model_validate(text).hybrid(by_key_head=False)


FAMILY = replace(
    qwen3_next.FAMILY,
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    config=Qwen35Config,
    spec=spec,
    multimodal=True,
    harmless_keys=f"{qwen3_next.FAMILY.harmless_keys} vision_config language_model_only",
    # A text token has the same position on all three axes of multimodal RoPE, which makes that plain RoPE.
    harmless_rope_keys=("mrope_section", "mrope_interleaved"),
    harmless_tensors=lambda *_: ("mtp.", "model.visual.", "visual."),
)
