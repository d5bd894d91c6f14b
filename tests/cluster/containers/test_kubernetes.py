import json
import re
import sys

import pytest

from launcher.testing import SchedulerConformance
from launcher.testing.site import Site
from tests.cluster.containers.gated_runs import (
    assert_no_step_was_lost,
    docker_run,
    release,
    write_gated_spec,
)
from tests.cluster.containers.testbed import SUBMITTER
from tests.support.runs import wait_until
from tests.support.sharded_runs import test_two_nodes_that_hold_a_shard_each_end_like_one_undisturbed_worker  # noqa: F401

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("containers"), pytest.mark.timeout(1500)]


@pytest.fixture
def site(namespace, tmp_path):
    # A node on a busy machine must not be taken for dead.
    yield namespace.site(tmp_path / "code", recovery={"heartbeat_timeout": 30})
    print(namespace.kubectl("get", "jobs,pods"), namespace.kubectl("get", "events")[-4000:])
    namespace.kubectl("delete", "jobs,resourcequotas", "--all", "--cascade=foreground")
    assert_nothing_is_left(namespace)


def assert_nothing_is_left(namespace):
    wait_until(lambda: not namespace.leftovers(), "the run's objects to be deleted")


def set_quota(namespace, limit):
    namespace.kubectl("create", "quota", "limit", f"--hard={limit}")
    in_force = ("get", "quota", "limit", "-o", "jsonpath={.status.hard}")
    wait_until(lambda: namespace.kubectl(*in_force), "the quota to count")


class TestKubernetes(SchedulerConformance):
    def test_a_crash_beyond_the_budget_fails_the_run_with_its_own_error(self, site, namespace):
        super().test_a_crash_beyond_the_budget_fails_the_run_with_its_own_error(site)
        namespace.kubectl("wait", "jobs", "--all", "--for=condition=Failed", "--timeout=120s")
        (job,) = namespace.of_runs("jobs")
        assert {condition["reason"] for condition in job["status"]["conditions"]} == {"PodFailurePolicy"}
        assert len(namespace.of_runs("pods")) == 1


def test_a_run_outlives_deletion_eviction_scaling_and_suspension_and_ends_bit_identical(
    testbed, namespace, site, tmp_path, request
):
    def regrouped(status, workers):
        """The status once a later group of that size has trained."""
        later = site.wait_until(
            lambda s: s["generation"] > status["generation"] and s["world_size"] == workers
        )
        return site.wait_for_training(workers, beyond=later["step"])

    def wait_for_leaving(node):
        wait_until(lambda: re.search(rf"\({node}, host \S+\) left", site.logs()), f"{node} to leave")

    def suspend(value):
        namespace.kubectl("patch", "job", job, "--patch", json.dumps({"spec": {"suspend": value}}))

    write_gated_spec(site, nodes="2-3", recovery={"max_failures": 0})
    site.submit()
    status = site.wait_for_training(workers=3)
    (job,) = (one["metadata"]["name"] for one in namespace.of_runs("jobs"))

    namespace.kubectl("delete", "pod", namespace.running_pod(0), "--wait=false")
    wait_for_leaving("node0")
    # Until pod 0 is back, the last pod then holds the state alone, below the minimum.
    evicted = namespace.running_pod(1)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{evicted}/eviction"
    namespace.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
    wait_for_leaving("node1")
    status = regrouped(status | {"generation": status["generation"] + 2}, workers=3)

    site.launcher("scale", site.spec, 2)
    status = regrouped(status, workers=2)
    site.launcher("scale", site.spec, 3)
    status = regrouped(status, workers=3)

    suspend(True)
    wait_until(lambda: not namespace.of_runs("pods"), "all pods to leave")
    paused = site.status()
    assert (paused["state"], paused["requeued"]) == ("preempted", True)
    assert "suspended" in paused["reason"]
    assert paused["checkpoint_step"] == paused["step"]
    release(site)
    suspend(False)

    local = Site("local", tmp_path / "local")
    write_gated_spec(local, pause=0)
    container = docker_run(testbed, local.folder)
    request.addfinalizer(lambda: testbed.docker("rm", "--force", container))

    assert "completed step 500" in site.launcher("logs", "--follow", site.spec).stdout
    (listed,) = json.loads(site.launcher("list", site.spec, "--json").stdout)
    assert (listed["state"], listed["submission"]) == ("succeeded", 1)
    namespace.kubectl("wait", "job", job, "--for=condition=Complete", "--timeout=180s")
    assert not namespace.of_runs("jobs")[0]["status"].get("failed")
    assert_no_step_was_lost(site)
    assert testbed.docker("wait", container).strip() == "0"
    assert site.weights() == local.weights()


@pytest.mark.parametrize(
    ("keys", "quota", "reason"),
    [
        ({"image": "localhost/absent:1", "kubernetes": {"pull_policy": "Never"}}, None, "localhost/absent:1"),
        ({"resources": {"gpus": 1000}}, None, "Insufficient nvidia.com/gpu"),
        ({}, "pods=0", "exceeded quota"),
    ],
    ids=["missing image", "unschedulable", "quota"],
)
def test_status_says_why_pods_do_not_run_and_a_cancel_leaves_nothing(site, namespace, keys, quota, reason):
    if quota:
        set_quota(namespace, quota)
    site.write_spec(**keys)
    site.submit()
    assert site.wait_until(lambda status: reason in (status["reason"] or ""))["state"] == "pending"
    assert {name.partition("/")[0] for name in namespace.leftovers()} >= {"Job", "Secret", "NetworkPolicy"}
    assert "is cancelled" in site.launcher("cancel", site.spec).stdout
    assert_nothing_is_left(namespace)


def test_a_pod_on_a_machine_that_never_answers_is_named_and_scaling_stands_in_for_it(
    site, namespace, request
):
    # A machine with no kubelet, to which the test binds a pod in the scheduler's place.
    machine = f"{namespace.name}-dead"
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": machine},
        "spec": {"unschedulable": True},
    }
    namespace.kubectl("create", "-f", "-", input=json.dumps(node))
    request.addfinalizer(lambda: namespace.kubectl("delete", "node", machine))
    site.write_spec(nodes="1-2", kubernetes={"pod_template": {"spec": {"schedulerName": "nobody"}}})
    site.submit()
    index = "batch.kubernetes.io/job-completion-index"
    name = wait_until(lambda: namespace.of_runs("pods", f"{index}=0"), "a pod")[0]["metadata"]["name"]
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": machine}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/binding"
    namespace.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(binding))
    namespace.kubectl("delete", "pod", name, "--force", "--wait=false")
    assert (
        name in site.wait_until(lambda s: f"kubectl delete node {machine}" in (s["reason"] or ""))["reason"]
    )
    site.launcher("scale", site.spec, 2)
    wait_until(lambda: namespace.of_runs("pods", f"{index}=2"), "a pod in its place")
    site.launcher("scale", site.spec, 1)
    assert namespace.of_runs("jobs")[0]["spec"]["maxFailedIndexes"] == 1


SET_ASIDE = """
import sys
from launcher.runs.finding import find_submission
from trainer.run.records import BadNode

node = BadNode(node="node0", host="pod", machine=sys.argv[2], fault="start", message="")
getattr(find_submission(sys.argv[1]), sys.argv[3])(node)
"""
REPLACE = """
import sys
from launcher.runs.finding import find_submission
from launcher.schedulers import find_scheduler

submission = find_submission(sys.argv[1])
print(*find_scheduler("kubernetes").replace_bad_nodes(submission, submission.handle()), end="")
"""


@pytest.mark.long
def test_the_replacement_of_a_node_that_is_set_aside_avoids_its_machine(site, namespace, request):
    def replace():
        return site.run(sys.executable, "-c", REPLACE, site.spec).stdout

    def size_and_labelled():
        labelled = namespace.of_runs("pods", "elastic-launcher/set-aside")
        return namespace.of_runs("jobs")[0]["spec"]["completions"], len(labelled)

    def allow_on_pods(*verbs):
        rules = json.loads(namespace.kubectl("get", "role", SUBMITTER, "-o", "json"))["rules"]
        path = f"/rules/{[rule['resources'] for rule in rules].index(['pods'])}/verbs"
        change = json.dumps([{"op": "replace", "path": path, "value": verbs}])
        namespace.kubectl("patch", "role", SUBMITTER, "--type=json", "--patch", change)

    # The agent need not get as far as training.
    site.write_spec(setup=['echo "runs on $LAUNCHER_MACHINE."; sleep 900'])
    site.submit()
    machine = wait_until(lambda: re.search(r"runs on ([\w.-]+)\.", site.logs()), "the agent")[1]
    assert namespace.of_runs("pods")[0]["spec"]["nodeName"] == machine
    assert replace() == ""
    site.run(sys.executable, "-c", SET_ASIDE, site.spec, machine, "set_aside")

    request.addfinalizer(lambda: allow_on_pods("list", "patch"))
    allow_on_pods("list")
    assert "would not be replaced" in site.launcher("doctor", site.spec, "--scheduler", "kubernetes").stdout
    assert "may not patch pods" in replace()
    assert "may not patch pods" in site.launcher("scale", site.spec, 1).stderr
    assert size_and_labelled() == (1, 0)

    allow_on_pods("list", "patch")
    assert f"replaces node0, and avoids {machine}" in wait_until(replace, "news")
    assert replace() == ""
    site.launcher("scale", site.spec, 1)
    assert size_and_labelled() == (2, 1)
    second = ("pods", "batch.kubernetes.io/job-completion-index=1")
    if len(namespace.kubectl("get", "nodes", "-o", "name").split()) == 1:
        site.wait_until(lambda status: re.search("node1: .*anti-affinity", status["reason"] or ""))
        site.run(sys.executable, "-c", SET_ASIDE, site.spec, machine, "take_back")
        assert replace() == "" and size_and_labelled() == (2, 0)
        wait_until(lambda: namespace.of_runs(*second)[0]["spec"].get("nodeName"), "the machine to be used")
    else:
        placed = wait_until(
            lambda: [p for p in namespace.of_runs(*second) if "nodeName" in p["spec"]], "a pod"
        )
        assert placed[0]["spec"]["nodeName"] != machine


def test_a_submit_that_fails_halfway_leaves_nothing(site, namespace):
    # Without the trial that submit begins with, it is as if the quota ran out just after it.
    untried = (
        "from launcher.schedulers.kubernetes.scheduler import KubernetesScheduler as scheduler;"
        "scheduler.check = lambda *_: None; from launcher.cli import main; main()"
    )
    set_quota(namespace, "secrets=1")
    site.write_spec()
    failed = site.run(sys.executable, "-c", untried, "submit", site.spec, "-s", "kubernetes", expect=2)
    assert "exceeded quota" in failed.stderr
    assert_nothing_is_left(namespace)


def test_kubectl_accepts_a_dry_run_with_every_option_at_the_restricted_level(site, namespace):
    options = {
        "volumes": [{"path": "/data", "claim": "data", "sub_path": "a", "read_only": True}],
        "shared_memory": "1Gi",
        "service_account": "default",
        "pull_secrets": ["registry"],
        "node_selector": {"pool": "1e3"},
        "tolerations": ["spot", {"key": "team", "value": "y", "effect": "NoSchedule"}],
        "priority_class": "low",
        "queue": "team",
        "annotations": {"kueue.x-k8s.io/elastic-job": "true"},
        "metrics_namespace": "monitoring",
        "pod_template": {"spec": {"containers": [{"name": "trainer", "workingDir": "/tmp"}]}},
    }
    resources = {"gpus": 8, "cpus": 1.5, "memory": "32Gi"}
    site.write_spec(name="9" + "_Long.name" * 9, nodes="2-1000", kubernetes=options, resources=resources)
    apply = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
    assert namespace.kubectl(*apply, input=site.submit("--dry-run").stdout).count("created") == 2


def test_doctor_passes_the_shipped_role_and_names_the_rights_that_are_lacking(site):
    doctor = ("doctor", site.spec, "--scheduler", "kubernetes")
    site.write_spec()
    assert "every right" in site.launcher(*doctor).stdout
    site.write_spec(kubernetes={"namespace": "default"})
    assert "In the namespace default you may not create jobs" in site.launcher(*doctor, expect=1).stdout
