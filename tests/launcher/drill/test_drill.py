import json

import pytest

from launcher.drill.faults import AILMENTS, ALL_FAULTS


@pytest.mark.long
def test_a_short_soak_of_every_fault_ends_bit_identical(make_run, monkeypatch):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 550)
    run = make_run(validation={"best": [{"metric": "loss", "mode": "min"}]})
    findings = json.loads(
        run.launcher("drill", "--kind", "all", "--faults", len(ALL_FAULTS), "--json").stdout
    )

    assert findings["passed"] and findings["identical"]
    assert {blow["fault"] for blow in findings["blows"]} == set(ALL_FAULTS)
    assert not run.processes() and run.status() is None


@pytest.mark.services
def test_the_run_names_the_node_of_each_ailment_and_ends_bit_identical(make_run, monkeypatch):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 300)
    kinds = [word for kind in AILMENTS for word in ("--kind", kind)]
    findings = json.loads(make_run().launcher("drill", *kinds, "--faults", len(AILMENTS), "--json").stdout)

    assert findings["passed"] and findings["identical"]
    assert {blow["fault"] for blow in findings["blows"] if "node" in blow["found"]} == set(AILMENTS)


@pytest.mark.services
def test_a_drill_finds_randomness_that_the_trainer_cannot_see(make_run):
    run = make_run()
    task = run.path.parent / "probe.py"
    task.write_text(
        task.read_text().replace("random.uniform(", "PRIVATE.uniform(") + "\nPRIVATE = random.Random(0)\n"
    )
    output = run.launcher("drill", "--nodes", 2, "--faults", 1, "--kind", "kill-worker", expect=1).stdout

    assert (
        "0 steps lost" in output and "the weights differ" in output and "private random generator" in output
    )


HIDDEN_COUNTER = """

class Counting(Probe):
    '''Its counter reaches neither the weights nor a checkpoint, and a survivor would keep it.'''

    updates = 0

    def __init__(self, notes):
        super().__init__(notes)
        self.copy = nn.Linear(1, 1).requires_grad_(False)

    def after_step(self, step):
        super().after_step(step)
        self.updates += 1
        self.copy.bias.fill_(self.updates)

    def summarize(self, columns, source):
        return {"updates": self.updates}
"""


@pytest.mark.services
def test_the_shortest_drill_finds_hidden_state_in_an_attribute_and_a_score(make_run):
    run = make_run(task="probe.py:Counting")
    run.append_to_task(HIDDEN_COUNTER)
    # A fault that replaces a worker would have the run's own check find the attribute, and end the drill.
    fault = ["--faults", 1, "--kind", "freeze-node", "--set", "recovery.heartbeat_timeout=2s"]
    findings = json.loads(run.launcher("drill", "--nodes", 2, *fault, "--json", expect=1).stdout)
    assert findings["largest_difference"] == 0
    assert {"attributes/copy/bias", "scores/step 18/updates"} <= set(findings["differing"])
