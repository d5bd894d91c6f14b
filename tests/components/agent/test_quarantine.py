"""A bad node is named and set aside, and the run ends as if it had never been there."""

import re
import shutil
import signal
import urllib.request

import pytest

from tests.support.runs import LAUNCH, PATIENCE, PROBE, assert_same_bits, signal_family
from tests.support.tasks.ailing import Ailing
from trainer.reporting.metrics.endpoint import open_endpoints

IS_NODE_1 = "grep -qzx node1 /proc/$PPID/cmdline"


@pytest.fixture
def ailing_run(make_run):
    def make(ailment=None, nodes=("node1",), size="2-3", **changes):
        run = make_run(task="ailing.py:Ailing", resources={"nodes": size}, **changes)
        run.change(recovery={"join_window": "0.2s"} | changes.get("recovery", {}))
        shutil.copy(PROBE.with_name("ailing.py"), run.path.parent)
        run.change(args={"ailment": ailment, "nodes": nodes and list(nodes)})
        return run

    return make


def assert_went_on_without(run, make_run, fault, node="node1"):
    status = run.status()
    assert (status.state, [(one.node, one.fault) for one in status.bad_nodes]) == (
        "succeeded",
        [(node, fault)],
    )
    assert [event["node"] for event in run.events("set-aside")] == [node]
    (calm := make_run(steps=run.steps)).fit_task(Ailing)
    assert_same_bits(run.state(), calm.state())
    return status.bad_nodes[0].message


def finish_once_set_aside(run):
    run.wait_for(lambda: run.folder.latest_submission() and run.folder.latest_submission().bad_nodes(), "it")
    run.finish()


@pytest.mark.services
def test_a_node_whose_setup_fails_is_set_aside_and_status_metric_and_webhook_say_so(
    ailing_run, make_run, webhook
):
    run = ailing_run(size="1-2", held=True, setup=[f"! {IS_NODE_1} || (echo no mount; false)"])
    run.change(recovery={"max_failures": 0}, notify={"webhook": webhook.url})
    run.start()
    run.wait_for(lambda: run.events("set-aside") and webhook.posts, "its event")
    assert "node1" in (text := run.launcher("status").stdout) and "no mount" in text
    (endpoint,) = (one for one in open_endpoints(run.folder.latest_submission()) if one.node == "node1")
    with urllib.request.urlopen(f"http://{endpoint.target}/metrics") as page:
        assert re.search(r'trainer_node_set_aside\{fault="setup",node="node1".*\} 1', page.read().decode())
    run.finish()
    assert_went_on_without(run, make_run, "setup")
    assert [post["event"] for post in webhook.posts] == ["set-aside", "succeeded"]
    assert "node1" in webhook.posts[0]["text"]


@pytest.mark.services
def test_a_setup_that_fails_everywhere_fails_the_run_and_blames_no_node(ailing_run):
    run = ailing_run(size="1-3", setup=["echo no such package; false"])
    assert "no such package" in run.submit(expect=1).stderr
    assert run.status().bad_nodes == () and not run.events("set-aside")


@pytest.mark.long
def test_a_task_that_no_node_can_import_fails_the_run_and_blames_no_node(make_run):
    run = make_run(resources={"nodes": "1-3"})
    run.append_to_task("\nimport no_such_module\n")
    assert "no_such_module" in run.submit(expect=2).stderr
    assert run.status().bad_nodes == ()


@pytest.mark.services
def test_a_node_whose_data_cannot_be_read_is_set_aside_without_spending_the_budget(ailing_run, make_run):
    run = ailing_run("stale mount", size="1-2", held=True, recovery={"max_failures": 1})
    run.start_on(2)
    run.allow(1)
    run.wait_for(lambda: run.events("crash") and len(run._latest_group()) == 2, "a crash and a replacement")
    run.allow(5)
    finish_once_set_aside(run)
    assert "Stale file handle" in assert_went_on_without(run, make_run, "crashes")


@pytest.mark.long
def test_a_node_with_other_labels_is_kept_out(ailing_run, make_run):
    (run := ailing_run("other labels", ["node0"], recovery={"join_window": "20s"})).submit()
    assert "train_data" in assert_went_on_without(run, make_run, "differs", "node0")


@pytest.mark.services
def test_after_a_bit_flips_in_one_of_three_replicas_the_run_goes_back_and_ends_identical(
    ailing_run, make_run
):
    run = ailing_run("flipped bit", held=True, checkpoint={"permanent_every": "5 steps"})
    run.start_on(3)
    run.finish()
    assert "model/2.weight" in assert_went_on_without(run, make_run, "replica")
    assert [event["step"] for event in run.events("rolled-back")] == [10]


@pytest.mark.parametrize(
    ("ailment", "every", "rolled_back"),
    [
        pytest.param("one wrong gradient", 1, [], marks=pytest.mark.services),
        pytest.param("wrong gradients", 9, [5], marks=pytest.mark.long),
    ],
)
def test_an_audit_finds_wrong_gradients_and_the_run_ends_identical(
    ailing_run, make_run, ailment, every, rolled_back
):
    run = ailing_run(
        ailment,
        held=True,
        recovery={"audit_every": f"{every} steps"},
        checkpoint={"permanent_every": "5 steps"},
    )
    run.start_on(3)
    run.finish()
    assert_went_on_without(run, make_run, "audit")
    assert [event["step"] for event in run.events("rolled-back")] == rolled_back


@pytest.mark.long
def test_two_nodes_with_the_same_flipped_bit_are_set_aside_if_most_agree(ailing_run, make_run):
    run = ailing_run("flipped bit", ["node1", "node3"], size="2-5", held=True)
    run.change(checkpoint={"permanent_every": "5 steps"})
    run.start_on(5)
    run.finish()
    assert sorted(one.node for one in run.status().bad_nodes) == ["node1", "node3"]
    (calm := make_run(steps=run.steps)).fit_task(Ailing)
    assert_same_bits(run.state(), calm.state())


@pytest.mark.long
def test_a_node_that_is_set_aside_counts_neither_for_a_scale_nor_for_a_notice_to_all(ailing_run):
    run = ailing_run(size="1-3", held=True, setup=[f"! {IS_NODE_1.replace('node1', 'node0')}"])
    run.start_on(2)
    run.wait_for(lambda: run.events("set-aside"), "its event")
    run.launcher("scale", 1)
    run.wait_for(lambda: set(run.agents()) == {"node0", "node1"}, "node2 alone to go")
    run.allow(3)
    run.wait_for(lambda: run.status().step == 3, "three steps")
    signal_family(run.agents()["node1"], signal.SIGTERM)
    run.finish(expect=1)
    assert (run.status().state, run.status().checkpoint_step) == ("preempted", 3)


def append(run, code):
    task = run.path.with_name("ailing.py")
    task.write_text(f"{task.read_text()}\n{code}\n")


@pytest.mark.long
def test_a_node_that_fails_its_health_check_is_set_aside(ailing_run, make_run):
    run = ailing_run(size="1-2", held=True)
    site = run.root / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, sys\n"
        "parent = open(f'/proc/{os.getppid()}/cmdline', 'rb').read()\n"
        "if 'forkserver' in ' '.join(sys.orig_argv) and b'node1' in parent:\n"
        "    import torch\n"
        "    torch.Tensor.__matmul__ = lambda a, b: torch.matmul(a, b) + a.is_floating_point()\n"
    )
    run.spawn([*LAUNCH, "submit", str(run.path)], env=run.environment() | {"PYTHONPATH": str(site)})
    finish_once_set_aside(run)
    assert "wrong entries" in assert_went_on_without(run, make_run, "health")


@pytest.mark.long
def test_a_node_that_cannot_start_is_set_aside_and_taken_back_once_it_can(ailing_run):
    run = ailing_run(size="1-2", held=True)
    (broken := run.notes / "broken").touch()
    append(run, f"if own_node() == 'node1' and os.path.exists({str(broken)!r}): import no_such_module")
    run.start()
    run.wait_for(lambda: run.events("set-aside"), "its event")
    assert [one.fault for one in run.status().bad_nodes] == ["start"]
    broken.unlink()
    run.wait_for(lambda: run.events("taken-back"), "its return")
    run.finish()
    assert run.status().bad_nodes == ()


@pytest.mark.long
def test_a_node_that_only_slows_the_group_is_dropped(ailing_run, make_run):
    run = ailing_run("slow", size="1-2", steps=300, held=True)
    append(run, "from trainer.loop import balancer as b; b.SECONDS_PER_REVIEW, b.REVIEWS_BEFORE_DROP = 0, 10")
    run.start_on(2)
    run.finish()
    assert "times as long" in assert_went_on_without(run, make_run, "slow")


@pytest.mark.long
def test_a_bad_node_that_the_run_cannot_spare_fails_it_by_name(ailing_run):
    run = ailing_run("other labels", size=3, recovery={"max_failures": 1})
    assert "node1 differs from the others" in run.submit(expect=1).stderr
    assert not run.checkpoint_steps()


@pytest.mark.parametrize(
    "ailment",
    [
        pytest.param("poisoned sample", marks=pytest.mark.services),
        pytest.param("deadly sample", marks=pytest.mark.long),
    ],
)
def test_a_sample_that_fails_on_every_node_is_the_tasks_fault_and_the_step_before_it_is_saved(
    ailing_run, ailment
):
    run = ailing_run(ailment, nodes=None, size="1-2", steps=205)
    output = run.submit(expect=1).stderr
    status = run.status()
    assert (status.error.step, status.checkpoint_step, status.bad_nodes) == (201, 200, ())
    assert ("sample 2003 of train_data" if ailment == "poisoned sample" else "SIGABRT") in output


@pytest.mark.long
def test_two_newcomers_that_agree_outweigh_a_node_that_was_only_first(ailing_run):
    run = ailing_run("other labels", ["node0"], size="1-3", held=True)
    (gate := run.notes / "gate").touch()
    append(run, f"while own_node() != 'node0' and os.path.exists({str(gate)!r}): time.sleep(0.05)")
    run.start_on(1)
    gate.unlink()
    assert run.process.wait(PATIENCE) == 1
    assert "as many nodes as are left" in run.status().error.message
