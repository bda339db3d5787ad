"""Expert placement: the table `[layer, rank, slot] -> expert`, with -1 for an empty slot."""

from moray.eplb.planner import plan_placement

__all__ = ["plan_placement"]
