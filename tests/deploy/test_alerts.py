from tests.deploy.tools import ROOT, need, run


def test_each_alert_fires_when_it_should_and_not_otherwise():
    need("promtool")
    run("promtool", "check", "config", ROOT / "deploy/prometheus/prometheus.yaml")
    run("promtool", "test", "rules", ROOT / "tests/deploy/alerts.yaml")
