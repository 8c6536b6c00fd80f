"""The Prometheus alert rules. The slow tests need `promtool`, which `make slow-models` extracts."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.k8s.test_dashboard import DASHBOARD, get_exported_labels

ROOT = Path(__file__).parents[2]
RULE_FILE = yaml.safe_load((ROOT / "k8s/alerts.yaml").read_text())["spec"]
RULES = [rule for group in RULE_FILE["groups"] for rule in group["rules"]]
CASES_PATH = Path(__file__).with_name("alert_cases.yaml")


def run_promtool(directory, rule_file, *arguments):
    (directory / "rules.yaml").write_text(yaml.safe_dump(rule_file))
    promtool_path = shutil.which("promtool") or ROOT / ".venv-promtool/usr/bin/promtool"
    return subprocess.run([promtool_path, *arguments], cwd=directory, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_alert_uses_exported_metrics_and_is_tested_and_documented(rule):
    labels_by_metric = get_exported_labels()
    labels = set(re.findall(r"(?:by \(|\{)(\w+)", rule["expr"]))
    for name in re.findall(r"\w+:\w+", rule["expr"]):
        assert labels <= labels_by_metric[name]
    assert f"- alertname: {rule['alert']}\n" in CASES_PATH.read_text()
    assert f"`{rule['alert']}`" in (ROOT / "docs/deploy/monitoring.md").read_text()


@pytest.mark.slow
def test_alerts_pass_promtool_check_and_unit_tests(tmp_path):
    shutil.copy(CASES_PATH, tmp_path)
    for arguments in (["check", "rules", "rules.yaml"], ["test", "rules", CASES_PATH.name]):
        result = run_promtool(tmp_path, RULE_FILE, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_dashboard_queries_pass_promtool_check(tmp_path):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    rules = [
        {"record": f"query_{index}", "expr": query.replace("$__rate_interval", "1m").replace("$model", "m")}
        for index, query in enumerate(queries)
    ]
    result = run_promtool(tmp_path, {"groups": [{"name": "dashboard", "rules": rules}]}, "check", "rules", "rules.yaml")
    assert result.returncode == 0, result.stdout + result.stderr
