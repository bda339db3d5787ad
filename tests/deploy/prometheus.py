"""A real Prometheus with the shipped configuration, and the dashboards' queries."""

import json
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from tests.api.stage import Client
from tests.deploy.tools import ROOT, background
from tests.server import free_port, wait_until

WINDOW = 3600  # longer than any test, so that a rate times this is a counter's whole rise


class Prometheus(Client):
    def query(self, expression, at=None):
        """Values by their labels."""
        for name, value in {"$job": "moray", "${prefix}": "moray_", "$__rate_interval": f"{WINDOW}s"}.items():
            expression = expression.replace(name, value)
        answer = self.send("/api/v1/query?" + urlencode({"query": expression} | ({"time": at} if at else {})))
        assert answer.status == 200, answer.data
        return [(row["metric"], float(row["value"][1])) for row in answer.json["data"]["result"]]

    def when(self, condition):
        """The time of the first scrape from now on after which the expression has a result."""

        def met():
            stamps = [at for _, at in self.query('timestamp(up{job="moray"})') if self.query("up == 1", at)]
            return next((at for at in stamps if at > began and self.query(condition, at)), None)

        [(_, began)] = self.query("vector(time())")
        return wait_until(met, 180, 0.3)

    def panel(self, panel, at):
        """Values by the legends that Grafana would give them."""
        values = {}
        for target in panel["targets"]:
            for labels, value in self.query(target["expr"], at):
                legend = target.get("legendFormat", "{{layer}} {{experts}}")
                for name, text in labels.items():
                    legend = legend.replace("{{" + name + "}}", text)
                assert legend not in values and "{{" not in legend
                values[legend] = value
        return values


def panels():
    boards = [json.loads(path.read_text()) for path in (ROOT / "deploy/grafana/dashboards").iterdir()]
    return {panel["title"]: panel for board in boards for panel in board["panels"]}


@contextmanager
def prometheus(folder, target):
    shipped = ROOT / "deploy" / "prometheus"
    config = yaml.safe_load((shipped / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config["rule_files"] = [str(shipped / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    with background(log, "prometheus", *flags, f"--web.listen-address={address}"):
        wait_until(lambda: "ready to receive web requests" in log.read_text())
        yield Prometheus(f"http://{address}")
