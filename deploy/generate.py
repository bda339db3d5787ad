"""`python -m deploy.generate` writes the chart's files that follow from code. Run it when a setting changes."""

import json
from pathlib import Path
from typing import Any

from deploy.grafana.panels import dashboards
from deploy.values_schema import values_schema
from moray.moe.table import TRANSPORTS

CHART = Path(__file__).parents[1] / "helm" / "moray"


def transports() -> dict[str, Any]:
    return {
        name: {
            "gpus": "cpu" not in backend.devices,
            "rdma": backend.maps_peers,
            "rankCounts": backend.rank_counts,
            "nodeRanks": backend.node_ranks,
            "overlaps": backend.overlaps,
            "deterministic": bool(backend.deterministic),
        }
        for name, backend in TRANSPORTS.items()
    }


def files() -> dict[Path, str]:
    contents = {f"dashboards/{name}.json": board for name, board in dashboards().items()}
    contents |= {"values.schema.json": values_schema(), "transports.json": transports()}
    return {CHART / name: json.dumps(content, indent=1, sort_keys=True) + "\n" for name, content in contents.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
