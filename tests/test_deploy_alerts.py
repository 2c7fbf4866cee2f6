import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from lastseen_core import errors
from lastseen_core.index.plain import PlainIndex
from tests import needs
from tests.processes import wait_until

FOLDER = needs.ROOT / "deploy" / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.mark.parametrize("command", ["check rules alerts.yml", "test rules alerts.test.yml"])
def test_promtool_passes(command):
    done = subprocess.run([needs.program("promtool"), *command.split()], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr


def test_every_alert_fires_in_a_rule_test():
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_every_metric_and_label_in_a_rule_is_exported(service, model):
    def exported():
        families = text_string_to_metric_families(service.request("GET", "/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples]
        labels = {sample.name: set(sample.labels) for sample in samples if sample.labels.get("model", model) == model}
        return "lastseen_worker_info" in labels and labels

    service.ok("PUT", model, {"ttl": 60})
    service.ok("POST", f"{model}/batches", {"keys": ["item"], "values": [7], "lengths": [1], "timestamps": 100})
    labels, from_prometheus = wait_until(exported), {"job", "instance", "namespace"}
    for rule in RULES:
        metrics = set(re.findall(r"lastseen_\w+", rule["expr"]))
        assert metrics <= set(labels), rule["alert"]
        used = {
            *re.findall(r'(\w+)=~?"', rule["expr"]),
            *re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", rule["expr"]))),
            *re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"]),
        }
        for metric in metrics:
            assert used <= labels[metric] | from_prometheus, rule["alert"]


def test_every_label_value_in_a_rule_can_occur():
    expressions = " ".join(rule["expr"] for rule in RULES)
    outcomes = "|".join(re.findall(r'outcome=~?"(.*?)"', expressions)).split("|")
    assert [errors.from_slug(outcome, "").slug for outcome in outcomes] == outcomes
    assert re.findall(r'kernels="(.*?)"', expressions) == [PlainIndex.name]
