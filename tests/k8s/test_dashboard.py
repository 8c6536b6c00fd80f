import json
import re
from pathlib import Path

from prometheus_client import CollectorRegistry

from actors.metrics.definitions import EngineMetrics, IngressMetrics, RequestMetrics

DASHBOARD = json.loads((Path(__file__).parents[2] / "k8s/grafana-dashboard.json").read_text())


def get_exported_labels():
    """Return the label names of each exported metric. The aggregator adds `replica`."""
    registry = CollectorRegistry()
    EngineMetrics(registry, "model")
    IngressMetrics(registry, "model")
    request_metrics = RequestMetrics(registry)
    request_metrics.record_request("model", "key", "/route", 200, 0)
    request_metrics.record_usage("model", "key", 1, 1, 1)
    return {sample.name: {*sample.labels, "replica"} for family in registry.collect() for sample in family.samples}


def test_dashboard_queries_use_exported_metrics_and_labels():
    labels_by_metric = get_exported_labels()
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert targets
    for target in targets:
        query = target["expr"]
        names = re.findall(r"([\w:]+)\{", query)
        assert names, query
        assert set(re.findall(r"\w+:\w+", query)) == set(names), query
        labels = {*re.findall(r"(?:by \(|\{)(\w+)", query), *re.findall(r"\{\{(\w+)", target["legendFormat"])}
        for name in names:
            assert labels <= labels_by_metric[name], query


def test_dashboard_model_variable_uses_exported_label():
    (variable,) = (entry for entry in DASHBOARD["templating"]["list"] if entry["name"] == "model")
    name, label = re.fullmatch(r"label_values\((\S+), (\w+)\)", variable["query"]).groups()
    assert label in get_exported_labels()[name]
