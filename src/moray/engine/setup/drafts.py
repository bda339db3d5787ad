"""What can be decided about speculation, and refused, before any weight is loaded."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from moray.attention.backends import gqa_beside
from moray.attention.cache import AttentionSpec
from moray.attention.compressed_pages import CompressedCacheSpec
from moray.config.engine import EngineConfig
from moray.errors import MorayError
from moray.models.drafters.base import DraftDecoder, StoredDrafter
from moray.models.drafters.eagle3 import StoredEagle3
from moray.models.drafters.mtp import StoredMtp
from moray.models.drafters.stream_mtp import StoredStreamMtp
from moray.models.registry import StoredModel
from moray.models.spec import ModelSpec
from moray.moe.experts.base import ExpertSpec
from moray.scheduler.pages import AttentionWindow
from moray.scheduler.states import STEP_SNAPSHOTS

STEP_DRAFTS = 1024
"""The most on a rank in one step, since each has a row of logits."""
BACKLOG_ROWS = 8192
"""Of steps that an idle draft model has yet to follow. A large batch leaves the host no time to stage passes often."""
_FOUND: WeakKeyDictionary[StoredModel, StoredDrafter] = WeakKeyDictionary()


def stored_drafter(config: EngineConfig, model: StoredModel) -> StoredDrafter | None:
    """None if no draft model is asked for. It is found once, so that a recovery needs no Hub."""
    method, spec = config.speculative_config.method, model.spec
    if method not in ("mtp", "eagle3"):
        return None
    if AttentionWindow() not in spec.attention.attention_windows:
        raise MorayError(f"--speculative-config: {method} needs a model with some layer of full attention")
    if method == "eagle3" and spec.streams:
        raise MorayError("--speculative-config: eagle3 takes no model with several residual streams; use mtp or ngram")
    if method == "eagle3" and config.enable_dbo:
        raise MorayError("--speculative-config: eagle3 cannot be combined with --enable-dbo")
    if model not in _FOUND:
        mtp = StoredStreamMtp if spec.streams else StoredMtp
        _FOUND[model] = mtp(spec) if method == "mtp" else StoredEagle3(config, spec)
    return _FOUND[model]


def all_experts(spec: ModelSpec, drafter: StoredDrafter | None) -> ExpertSpec:
    """With the formats of the draft model's, which are often left unquantised."""
    experts = spec.experts
    if not (drafter and drafter.spec.num_moe_layers) or drafter.spec.experts.scheme == experts.scheme:
        return experts
    return replace(experts, other_layers=(*experts.other_layers, (spec.num_moe_layers, drafter.spec.experts.scheme)))


def step_drafts(config: EngineConfig) -> int:
    if not config.speculative_config.method:
        return 0
    return min(config.sequences * config.speculative_config.deepest, config.token_budget, STEP_DRAFTS)


def draft_slots(config: EngineConfig) -> int:
    """Of recurrent state, which a step stores before each draft. Two steps are under way at once."""
    return 2 * min(step_drafts(config), STEP_SNAPSHOTS)


def draft_logits_bytes(config: EngineConfig, spec: ModelSpec) -> int:
    """In 16 bits, the target's and a draft model's. Under TP, the ranks' parts exist beside them."""
    return 2 * (2 * config.sequences + step_drafts(config)) * spec.vocab * min(config.tensor_parallel_size, 2)


def backlog_bytes(model: DraftDecoder) -> int:
    return model.given[:BACKLOG_ROWS].nbytes


def draft_rows(config: EngineConfig) -> int:
    """The most in a TP group's step, with their padding."""
    return config.token_budget + -config.token_budget % config.tensor_parallel_size


def draft_table(spec: ModelSpec) -> int:
    """The KV cache group whose page tables the draft model's cache follows."""
    return spec.attention.attention_windows.index(AttentionWindow())


def draft_attention(target: str, spec: AttentionSpec) -> str:
    """The back end for a draft model, given the target's."""
    if spec.latent or isinstance(spec, CompressedCacheSpec):
        return target
    return gqa_beside(target, spec)
