import pytest

from launcher.schedulers.kubernetes import manifests, replacement
from tests.support.launches import forget_aws_settings, launch_in
from trainer.run.records import BadNode

BAD = [BadNode(node="node1", host="run-1", machine="gpu-7", fault="audit", message="")]
LABELLED = {"metadata": {"labels": {manifests.SET_ASIDE_LABEL: "true"}}}


def pod(index, machine, phase="Running"):
    metadata = {
        "name": f"run-{index}",
        "labels": {},
        "annotations": {"batch.kubernetes.io/job-completion-index": str(index)},
        "creationTimestamp": "10:00",
    }
    return {"metadata": metadata, "spec": {"nodeName": machine}, "status": {"phase": phase}}


@pytest.fixture
def job(tmp_path, monkeypatch):
    forget_aws_settings(monkeypatch)

    def make(**kubernetes):
        made = manifests.job(launch_in(tmp_path, resources={"nodes": "2-3"}, kubernetes=kubernetes))
        return manifests.merged(made, {"metadata": {"resourceVersion": "5"}})

    return make


def test_only_the_living_pod_of_that_node_on_that_machine_is_idle():
    assert list(replacement.idle_pods([pod(0, "gpu-7"), pod(1, "gpu-7")], BAD)) == [1]
    for later in (pod(1, "gpu-8"), pod(1, None, "Pending"), pod(1, "gpu-7", "Failed")):
        assert replacement.idle_pods([later], BAD) == {}


def test_an_idle_pod_is_labelled_once_and_loses_the_label_when_it_is_taken_back():
    healthy, idle = pod(0, "gpu-6"), pod(1, "gpu-7")
    assert replacement.label_changes([healthy, idle], [idle]) == {"run-1": LABELLED}
    labelled = manifests.merged(idle, LABELLED)
    assert replacement.label_changes([healthy, labelled], [labelled]) == {}
    assert manifests.merged(labelled, replacement.label_changes([labelled], [])["run-1"]) == idle


def test_the_job_grows_once_for_each_idle_pod_unless_it_has_changed_meanwhile(job):
    assert replacement.unreplaced(job(), [1, 3]) == [1]
    change = replacement.grown(job(), 2, [1])
    assert change["spec"] == {"completions": 4, "parallelism": 4, "maxFailedIndexes": 2}
    assert change["metadata"]["resourceVersion"] == "5"
    assert replacement.unreplaced(manifests.merged(job(), change), [1, 3]) == [3]


@pytest.mark.parametrize(("nodes", "indexes"), [(3, 5), (1, 2)])
def test_scaling_counts_neither_idle_nor_lost_indexes_and_leaves_nothing_to_replace(job, nodes, indexes):
    scaled = manifests.merged(job(), replacement.resized(nodes, 1, lost={0}, idle={2}))
    assert scaled["spec"]["completions"] == indexes
    assert replacement.unreplaced(scaled, [2]) == []


def test_a_job_that_kueue_would_requeue_is_known(job):
    elastic = job(queue="team", annotations={"kueue.x-k8s.io/elastic-job": "true"})
    assert list(map(replacement.growing_requeues, [job(), job(queue="team"), elastic])) == [
        False,
        True,
        False,
    ]


def test_pods_know_their_machine_and_avoid_labelled_pods_beside_the_users_own_rules(job):
    required, own = "requiredDuringSchedulingIgnoredDuringExecution", {"topologyKey": "rack"}
    overlay = {"spec": {"affinity": {"podAntiAffinity": {required: [own]}}}}
    template = job(pod_template=overlay)["spec"]["template"]
    ours, users = template["spec"]["affinity"]["podAntiAffinity"][required]
    wanted = ours["labelSelector"]["matchLabels"].items()
    assert users == own and not wanted <= template["metadata"]["labels"].items()
    assert wanted <= manifests.merged(template, LABELLED)["metadata"]["labels"].items()
    machine = {"name": "LAUNCHER_MACHINE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    assert machine in template["spec"]["containers"][0]["env"]
