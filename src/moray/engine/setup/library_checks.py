"""What a rank tries before it loads any weight, so that a library that cannot work costs seconds and not hours."""

import torch

from moray.attention.cache import Heads, LatentStep
from moray.comm.group import Group, find_store
from moray.comm.tensor_parallel import SingleRank
from moray.engine.runner.inputs import Inputs
from moray.engine.setup.kv_cache import make_attention
from moray.engine.setup.preflight import ResolvedConfig, preflight
from moray.errors import MorayError
from moray.messages.groups import RankAssignment
from moray.models.registry import StoredModel
from moray.moe.transports.base import Transport


@torch.inference_mode()
def check_library(assignment: RankAssignment, model: StoredModel, name: str, device: torch.device) -> None:
    """One of the back ends' `checks`. Libraries compile and download kernels on first use, which can fail anywhere."""
    resolved = without_weights(assignment, model)
    if name == assignment.backends.attention:
        _attend_to_one_row(resolved, device)
    elif name == assignment.backends.experts:
        resolved.backends.experts.load()(resolved.experts, 2, device)  # they compare themselves with the reference
    else:
        resolved.backends.transport.load()


@torch.inference_mode()
def open_transport(
    assignment: RankAssignment, model: StoredModel, location: str, device: torch.device, timeout: float
) -> Transport:
    """Collective. The transport that the rank keeps for life, once it has carried a round trip."""
    resolved = without_weights(assignment, model)
    wire = resolved.wire(resolved.placement(assignment.placement).shape[2])
    group = Group(find_store(location, timeout), assignment.rank, assignment.config.group_size, device, timeout)
    transport = resolved.backends.connect(wire, group, abortable=False)
    group.share([0])  # no rank closes a connection on which another still expects data
    group.close()
    return transport


def without_weights(assignment: RankAssignment, model: StoredModel) -> ResolvedConfig:
    return preflight(assignment.config.model_copy(update={"load_format": "dummy"}), assignment.backends, model)


def _attend_to_one_row(resolved: ResolvedConfig, device: torch.device) -> None:
    """Latent attention over a single token gives that token's latent."""
    spec = resolved.attention
    staged = Inputs(make_attention(resolved, device, 1), SingleRank()).stage([], 1, graph=False)
    assert not isinstance(staged.attention, LatentStep)  # those back ends are no library's, and are not checked
    rows = staged.rows(torch.zeros(1, dtype=torch.int32, device=device))
    qkv = torch.randn(1, spec.heads + 1, spec.head_dim, device=device).to(resolved.experts.dtype)
    expected = qkv[:, -1:, : spec.latent].clone()
    if not (staged.attention(0, qkv, rows.slot_mapping, Heads()) - expected).abs().max() < 0.05:
        raise MorayError("attention over one token came out wrong")
