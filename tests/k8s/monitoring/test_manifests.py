import json
import runpy
import subprocess
from pathlib import Path

import pytest
import yaml

MONITORING = Path(__file__).parents[3] / "k8s" / "monitoring"
RULE_TESTS = Path(__file__).with_name("rule_tests.yaml")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK prefers a format that few Grafanas read.
def test_the_generated_files_are_in_step_with_their_source():
    for path, text in runpy.run_path(str(MONITORING / "generate.py"))["render"]().items():
        assert path.read_text() == text, "run: python k8s/monitoring/generate.py"


@pytest.mark.parametrize("name", ["run.json", "runs.json"])
def test_every_panel_is_described_has_a_unit_and_follows_the_variables(name):
    dashboard = json.loads((MONITORING / "dashboards" / name).read_text())
    assert [variable["name"] for variable in dashboard["templating"]["list"]] == ["datasource", "run"]
    for panel in dashboard["panels"]:
        if panel["type"] != "row":
            assert panel["description"] and panel["datasource"]["uid"] == "${datasource}"
            assert panel["type"] == "table" or panel["fieldConfig"]["defaults"]["unit"]
            assert all('"$run"' in target["expr"] for target in panel["targets"])


def test_the_figures_of_live_runs_do_not_outlast_them():
    panels = json.loads((MONITORING / "dashboards" / "runs.json").read_text())["panels"]
    assert [panel["targets"][0]["instant"] for panel in panels if panel["type"] == "stat"] == [True] * 4


def test_every_file_that_compose_mounts_is_there():
    services = yaml.safe_load((MONITORING / "compose.yaml").read_text())["services"].values()
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    assert [source for source in sources if not (MONITORING / source).exists()] == ["prometheus"]


def test_each_alert_has_a_case_in_which_it_fires_and_one_in_which_it_is_quiet():
    (group,) = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"]
    cases = [
        case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    assert {(case["alertname"], bool(case.get("exp_alerts"))) for case in cases} == {
        (rule["alert"], fires) for rule in group["rules"] if "alert" in rule for fires in (True, False)
    }


@pytest.mark.services
def test_promtool_accepts_the_config_and_sees_the_alerts_fire_and_stay_quiet():
    subprocess.run(["promtool", "check", "config", MONITORING / "compose" / "prometheus.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", RULE_TESTS], check=True)
