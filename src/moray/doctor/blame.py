"""From the last states of a run's ranks to the rank that made it fail."""

from collections.abc import Sequence

from moray.doctor.processes import RankState
from moray.messages.hardware import GroupHardware

NAMED_RANKS = 4


def blame(states: Sequence[RankState], hardware: GroupHardware, timeout: float) -> str | None:
    """None if every rank finished."""
    unfinished = {rank: state for rank, state in enumerate(states) if not state.done}
    if not unfinished:
        return None
    failed = [rank for rank, state in unfinished.items() if state.error]
    if causes := [rank for rank in failed if not states[rank].lost_peer]:
        return _failure(causes, states, hardware)
    if frozen := [rank for rank, state in unfinished.items() if state.frozen]:
        return f"no answer in {timeout:g} s: {name_ranks(frozen, hardware)} froze while {states[frozen[0]].doing}"
    if failed:
        return _failure(failed, states, hardware)
    fewest = min(state.steps for state in unfinished.values())
    last = [rank for rank, state in unfinished.items() if state.steps == fewest]
    doing = states[last[0]].doing
    return f"no answer in {timeout:g} s: {name_ranks(last, hardware)} got least far, and hung while {doing}"


def name_ranks(ranks: Sequence[int], hardware: GroupHardware) -> str:
    names = []
    for rank in ranks[:NAMED_RANKS]:
        _, address, card, _ = hardware.ranks[rank]
        names.append(f"rank {rank} ({address}{'' if card is None else f', GPU {card}'})")
    return ", ".join(names) + (f" and {len(ranks) - NAMED_RANKS} more" if len(ranks) > NAMED_RANKS else "")


def _failure(ranks: list[int], states: Sequence[RankState], hardware: GroupHardware) -> str:
    first = states[ranks[0]]
    alike = [rank for rank in ranks if states[rank].error == first.error]
    return f"{name_ranks(alike, hardware)} failed while {first.doing}: {first.error}"
