"""Settings of expert load balancing."""

from pydantic import NonNegativeInt

from moray.config.base import Settings


class EplbConfig(Settings):
    num_redundant_experts: NonNegativeInt = 0
    """Slots per layer and expert group beyond one for each expert."""
