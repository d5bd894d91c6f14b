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


@pytest.mark.long
def test_the_run_names_the_node_of_each_ailment_and_ends_bit_identical(make_run, monkeypatch):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 300)
    kinds = [word for kind in AILMENTS for word in ("--kind", kind)]
    findings = json.loads(make_run().launcher("drill", *kinds, "--faults", len(AILMENTS), "--json").stdout)

    assert findings["passed"] and findings["identical"]
    assert {blow["fault"] for blow in findings["blows"] if "node" in blow["found"]} == set(AILMENTS)


@pytest.mark.long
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

    def after_step(self, step):
        super().after_step(step)
        self.updates += 1

    def summarize(self, columns, source):
        return {"updates": self.updates}


class Copying(Counting):
    def __init__(self, notes):
        super().__init__(notes)
        self.copy = nn.Linear(1, 1).requires_grad_(False)

    def after_step(self, step):
        super().after_step(step)
        self.copy.bias.fill_(self.updates)
"""


def shortest_drill(make_run, task, *options):
    run = make_run(task=f"probe.py:{task}")
    run.append_to_task(HIDDEN_COUNTER)
    return json.loads(run.launcher("drill", "--nodes", 2, "--faults", 1, *options, "--json", expect=1).stdout)


@pytest.mark.services
def test_the_shortest_drill_finds_hidden_state_in_a_score(make_run):
    findings = shortest_drill(make_run, "Counting")
    assert findings["largest_difference"] == 0 and "scores/step 18/updates" in findings["differing"]


@pytest.mark.services
@pytest.mark.parametrize(
    ("kind", "replicas_disagree"),
    [("kill-node", True), pytest.param("kill-all", False, marks=pytest.mark.long)],
)
def test_the_shortest_drill_finds_hidden_state_in_an_attribute(make_run, kind, replicas_disagree):
    findings = shortest_drill(make_run, "Copying", "--kind", kind)
    assert findings["largest_difference"] == 0 and "attributes/copy/bias" in findings["differing"]
    assert ("differ in attributes/copy/bias" in (findings["error"] or "")) == replicas_disagree
