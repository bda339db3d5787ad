"""All that `moray doctor` learnt, and the file of it that can be attached to a bug."""

import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from moray.doctor.checks import Finding
from moray.doctor.transports import Outcome, shares_cards
from moray.doctor.versions import installed
from moray.messages.hardware import GroupHardware, NodeFacts

SECRET = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)


@dataclass
class DoctorReport:
    options: dict[str, Any]
    findings: dict[str, list[Finding]] = field(default_factory=dict)
    """By node, and under `cluster`."""
    facts: dict[str, NodeFacts] = field(default_factory=dict)
    settings: dict[str, dict[str, str]] = field(default_factory=dict)
    """By node: those of the communication libraries, as its ranks get them."""
    hardware: GroupHardware | None = None
    transports: list[Outcome] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.level != "failed" for findings in self.findings.values() for finding in findings)

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        rows = [{"node": node} | one._asdict() for node, findings in self.findings.items() for one in findings]
        return {"version": 1, "ok": self.ok, "findings": rows}

    def write(self, path: Path) -> None:
        nodes = {
            name: {"facts": facts, "settings": _without_secrets(self.settings.get(name, {}))}
            for name, facts in self.facts.items()
        }
        details = {
            "written": datetime.now(UTC).isoformat(timespec="seconds"),
            "options": self.options,
            "versions": {"python": platform.python_version(), "kernel": os.uname().release} | installed(),
            "nodes": nodes,
            "layout": self.hardware and _layout(self.hardware),
            "transports": self.transports,
        }
        path.write_text(json.dumps(self.summary() | _plain(details), indent=2, default=str) + "\n")


def _without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(settings.items()) if not SECRET.search(name)}


def _layout(hardware: GroupHardware) -> dict[str, Any]:
    return {
        "device": hardware.device,
        "ranks_per_node": hardware.ranks_per_node,
        "shared_cards": shares_cards(hardware),
        "ranks": [{"node": rank.address, "card": rank.card} for rank in hardware.ranks],
    }


def _plain(value: Any) -> Any:
    """Records become objects, and sets lists. Left to `json`, a named tuple would lose its names."""
    if is_dataclass(value):
        value = {one.name: getattr(value, one.name) for one in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return sorted(value) if isinstance(value, frozenset) else value
