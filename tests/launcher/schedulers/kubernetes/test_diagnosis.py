from launcher.schedulers.base import JobState
from launcher.schedulers.kubernetes.diagnosis import diagnose


def job(nodes=1, condition=None):
    conditions = [{"type": condition, "status": "True", "reason": "Over"}] if condition else []
    return {"metadata": {}, "spec": {"completions": nodes}, "status": {"conditions": conditions}}


def pod(index, phase, born="10:00", **state):
    annotations = {"batch.kubernetes.io/job-completion-index": str(index)}
    return {
        "metadata": {"annotations": annotations, "creationTimestamp": born},
        "status": {"phase": phase, "containerStatuses": [{"name": "trainer", "state": state}]},
    }


def ended(index, code, **details):
    return pod(index, "Failed", terminated={"exitCode": code, **details})


def state_of(job, *pods, warning=None):
    return diagnose(job, list(pods), lambda _: warning)


def test_a_pod_that_ran_out_of_memory_is_named_until_it_is_replaced():
    killed = ended(1, 137, reason="OOMKilled")
    assert state_of(job(2), pod(0, "Running"), killed).reason.startswith("node1: OOMKilled")
    assert state_of(job(2), pod(0, "Running"), pod(1, "Running", born="10:01"), killed) == JobState(True)


def test_a_failed_job_gives_the_last_words_of_the_pod_that_crashed():
    crashed = ended(1, 1, message="Traceback\nNo module named 'components'\n")
    assert state_of(job(2, "Failed"), ended(0, 75), crashed) == JobState(
        False, "node1: exited with code 1: No module named 'components'"
    )


def test_one_cause_is_given_once_however_many_nodes_share_it():
    pods = [pod(index, "Pending", waiting={"reason": "ImagePullBackOff"}) for index in range(50)]
    assert state_of(job(50), *pods) == JobState(True, "50 nodes: ImagePullBackOff")


def test_events_explain_a_pod_that_is_stuck_without_saying_why():
    stuck = pod(0, "Pending", waiting={"reason": "ContainerCreating"})
    assert state_of(job(), stuck, warning="FailedMount").reason == "node0: FailedMount"


def test_a_node_that_was_scaled_away_is_no_trouble():
    assert state_of(job(1), pod(0, "Running"), ended(1, 137)) == JobState(True)


def test_a_deleted_job_is_live_until_its_pods_have_saved():
    assert state_of(None, pod(0, "Running")).alive
    assert state_of(None, ended(0, 75)) == JobState(False, "The Job was deleted.")
