"""`--hf-overrides`: changes to config.json, by vLLM's rules. One that would have no effect is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from moray.errors import MorayError
from moray.models.families.base import Family
from moray.models.spec import ModelSpec, text_model
from moray.models.unread import implied_keys, read_keys

ROPE_SPELLINGS = ("rope_parameters", "rope_scaling")
_IDENTITY = ("model_type", "architectures")
_UNSTRETCHED = ("rope_theta", "partial_rotary_factor")
"""RoPE's keys that may also stand beside its object, and that outlast a change of its type."""


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A value replaces the stored one whole. `text_config` is merged instead, and so are the objects within it.

    Where there is a `text_config`, keys outside it apply to it too, since it would otherwise hide them.
    """
    outer, inner = _split(overrides)
    text = values.get("text_config")
    if not isinstance(text, dict):
        if inner:
            raise MorayError("--hf-overrides has a text_config, and this model's config.json has none")
        return _changed(values, outer, merge=False)
    shared = {key: value for key, value in outer.items() if key not in _IDENTITY}
    text = _changed(_changed(text, shared, merge=False), inner, merge=True)
    kept = {key: value for key, value in values.items() if (key not in shared and key not in inner) or key in _IDENTITY}
    return kept | {key: outer[key] for key in _IDENTITY if key in outer} | {"text_config": text}


def refuse_idle_overrides(
    stored: dict[str, Any], overrides: Mapping[str, Any], family: Family, spec: ModelSpec
) -> None:
    """A key that is harmless in config.json is a mistake here. Null may still take any stored key away."""
    known = {*read_keys(family), *implied_keys(family, spec), *_IDENTITY}
    if spec.latent:
        known.remove("head_dim")  # MLA has sizes of its own
    present = text_model(stored)

    def idle(changes: Mapping[str, Any], path: str) -> Iterator[str]:
        for key, value in changes.items():
            if key in ROPE_SPELLINGS and isinstance(value, Mapping):
                used = {"type", *_UNSTRETCHED, *spec.rope.keys_in_use, *family.harmless_rope_keys}
                names = [name for name in value if name not in used and value[name] is not None]
                yield from (f"{path}{key}.{name} (with RoPE of type {spec.rope.rope_type})" for name in names)
            elif key not in known and not (value is None and key in present):
                yield path + key

    outer, inner = _split(overrides)
    if names := [*idle(outer, ""), *idle(inner, "text_config.")]:
        raise MorayError(f"--hf-overrides has keys that Moray does not read for {spec.model_type}: {'; '.join(names)}")


def _split(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
    outer = dict(overrides)
    inner = outer.pop("text_config", {})
    if not isinstance(inner, Mapping):
        raise MorayError("--hf-overrides takes keys and values under text_config")
    return outer, inner


def _changed(values: dict[str, Any], changes: Mapping[str, Any], *, merge: bool) -> dict[str, Any]:
    changed = _merged(values, changes) if merge else {**values, **changes}
    if changes.keys() & {*ROPE_SPELLINGS, *_UNSTRETCHED}:
        rope = _changed_rope(values, changes, merge=merge)
        changed |= {key: rope[key] for key in _UNSTRETCHED if key in changed and key in rope}
        changed |= {"rope_parameters": rope, "rope_scaling": None}
    return changed


def _changed_rope(values: dict[str, Any], changes: Mapping[str, Any], *, merge: bool) -> dict[str, Any]:
    """A change to RoPE counts whichever spelling the file has."""
    objects = [changes[name] for name in ROPE_SPELLINGS if name in changes]
    if len(objects) > 1 and all(objects) and objects[0] != objects[1]:
        raise MorayError("--hf-overrides has both rope_parameters and rope_scaling, which name the same thing")
    stored = _rope(values.get("rope_parameters") or values.get("rope_scaling"))
    new = _rope(next(filter(None, objects), None))
    if objects and not (merge and new):  # the stored object is replaced
        if new and "rope_type" not in new and stored.get("rope_type", "default") != "default":
            raise MorayError(f"--hf-overrides replaces the model's {stored['rope_type']} RoPE whole: give a rope_type")
        stored = {key: stored[key] for key in _UNSTRETCHED if key in stored}
    loose = {key: changes[key] for key in _UNSTRETCHED if key in changes}
    return {key: value for key, value in (stored | loose | new).items() if value is not None}


def _rope(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise MorayError(f"--hf-overrides: RoPE takes keys and values, not {value!r}")
    rope = dict(value or {})
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    return rope


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in changes.items():
        both_objects = isinstance(value, Mapping) and isinstance(values.get(key), Mapping)
        merged[key] = _merged(values[key], value) if both_objects else value
    return merged
