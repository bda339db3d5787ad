"""What a rank tries before it loads any weight, so that a library that cannot work costs seconds and not hours."""

import torch

from moray.attention.cache import Heads
from moray.comm.group import Group, find_store
from moray.comm.tensor_parallel import Alone
from moray.engine.runner.inputs import Inputs
from moray.engine.setup.kv_cache import make_attention
from moray.engine.setup.preflight import Blueprint, preflight
from moray.errors import MorayError
from moray.messages.groups import Seat
from moray.moe.transports.base import Transport


@torch.inference_mode()
def check_library(seat: Seat, name: str, device: torch.device) -> None:
    """One of the back ends' `checks`. Libraries compile and download kernels on first use, which can fail anywhere."""
    blueprint = without_weights(seat)
    if name == seat.backends.attention:
        _attend_to_one_row(blueprint, device)
    elif name == seat.backends.experts:
        blueprint.backends.experts.load()(blueprint.experts, 2, device)  # they compare themselves with the reference
    else:
        blueprint.backends.transport.load()


@torch.inference_mode()
def open_transport(seat: Seat, location: str, device: torch.device, timeout: float) -> Transport:
    """Collective. The transport that the rank keeps for life, once it has carried a round trip."""
    blueprint = without_weights(seat)
    wire = blueprint.wire(blueprint.placement(seat.placement).shape[2])
    group = Group(find_store(location, timeout), seat.rank, seat.config.group_size, device, timeout)
    transport = blueprint.backends.connect(wire, group)
    group.share([0])  # no rank closes a connection on which another still expects data
    group.close()
    return transport


def without_weights(seat: Seat) -> Blueprint:
    return preflight(seat.config.model_copy(update={"load_format": "dummy"}), seat.backends)


def _attend_to_one_row(blueprint: Blueprint, device: torch.device) -> None:
    """Latent attention over a single token gives that token's latent."""
    spec = blueprint.attention
    staged = Inputs(make_attention(blueprint, device, 1), Alone()).stage([], 1, graph=False)
    rows = staged.rows(torch.zeros(1, dtype=torch.int32, device=device))
    qkv = torch.randn(1, spec.heads + 1, spec.head_dim, device=device).to(blueprint.experts.dtype)
    expected = qkv[:, -1:, : spec.latent].clone()
    if not (staged.attention(0, qkv, rows.cache_rows, Heads()) - expected).abs().max() < 0.05:
        raise MorayError("attention over one token came out wrong")
