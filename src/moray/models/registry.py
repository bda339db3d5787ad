"""Recognising the model in a folder."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.hub import read_json
from moray.messages.pin import ModelPin
from moray.model_files import CONFIG_FILES, ModelFiles
from moray.models.families import (
    deepseek,
    deepseek_v2,
    deepseek_v4,
    deepseek_v32,
    glm4,
    glm4_lite,
    gpt_oss,
    granite,
    kimi,
    llama4,
    minimax,
    mixtral,
    qwen3,
    qwen3_5,
    qwen3_next,
)
from moray.models.families.base import Family, stored_experts
from moray.models.loader.checkpoint import Checkpoint, DummyCheckpoint
from moray.models.loader.weights import Weights
from moray.models.overrides import apply_overrides, refuse_idle_overrides
from moray.models.spec import ModelSpec, read_config, token_ids
from moray.models.unread import refuse_unread, unread_keys

FAMILIES: dict[str, Family] = {
    "deepseek_ref": deepseek_v4.FAMILY,
    "deepseek_v2": deepseek_v2.FAMILY,
    "deepseek_v3": deepseek.FAMILY,
    "deepseek_v32": deepseek_v32.V32,
    "deepseek_v4": deepseek_v4.FAMILY,
    "glm4_moe": glm4.FAMILY,
    "glm4_moe_lite": glm4_lite.FAMILY,
    "glm_moe_dsa": deepseek_v32.GLM5,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite.FAMILY,
    "kimi_k2": kimi.K2,
    "kimi_k25": kimi.K25,
    "llama4": llama4.FAMILY,
    "llama4_text": llama4.FAMILY,
    "minimax_m2": minimax.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen3_5_moe": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
}
"""By config.json's `model_type`."""


def read_spec(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelSpec:
    stored = read_config(folder)
    if stored_family := FAMILIES.get(str(stored.get("model_type"))):
        stored = stored_family.respell(stored)
    values = apply_overrides(stored, overrides) if overrides else stored
    family = FAMILIES.get(str(values.get("model_type")))
    named = values.get("architectures")
    kind = f"model_type {values.get('model_type')!r}"
    if family is None:
        refusal = f"{kind} is not supported"
        if named:
            refusal = f"the architecture {named} is not supported with {kind}"
        raise MorayError(f"{refusal}. These model types are: {', '.join(FAMILIES)}")
    if named and named not in [[name] for name in family.architectures]:
        supported = ", ".join(family.architectures)
        raise MorayError(f"the architecture {named} is not supported with {kind}. These are: {supported}")
    try:
        spec = family.spec(values)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        source = f"{folder / 'config.json'}{' with --hf-overrides' if overrides else ''}"
        raise MorayError(f"{source} is invalid or not supported: {problems}") from None
    if overrides:
        refuse_idle_overrides(stored, overrides, family, spec)
    spec = replace(spec, experts=stored_experts(family, spec))
    if unread := unread_keys(values, family, spec):
        with suppress(MorayError):  # the weights may not be here yet
            unread += replace(open_weights(folder, spec), fp8_cache=False).unread()
        refuse_unread(unread)
    generation = folder / "generation_config.json"
    eos_ids = token_ids(read_json(generation).get("eos_token_id") if generation.exists() else None)
    if not (eos_ids and family.stale_eos):
        eos_ids |= spec.eos_ids
    return replace(spec, eos_ids=frozenset(token for token in eos_ids if 0 <= token < spec.vocab))


def open_weights(folder: Path, spec: ModelSpec, *, dummy_seed: int | None = None) -> Weights:
    family = FAMILIES[spec.model_type]
    source = Checkpoint(folder, rename=family.rename) if dummy_seed is None else DummyCheckpoint(dummy_seed)
    return Weights(source, spec, family)


class StoredModel:
    """The model as one process finds it, once: its files, its spec and, when they are first asked for, its weights."""

    def __init__(self, config: EngineConfig, pin: ModelPin | None = None) -> None:
        self.files = ModelFiles(config, pin)
        with self.files.reading(CONFIG_FILES) as folder:
            self.spec = read_spec(folder, config.hf_overrides)

    @cached_property
    def weights(self) -> Weights:
        """They are downloaded if need be, and each tensor that is read is held against the pin."""
        self.files.fetch_weights()
        family = FAMILIES[self.spec.model_type]
        return Weights(Checkpoint(self.files.folder, self.files, family.rename), self.spec, family)
