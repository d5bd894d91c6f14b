import pytest

from launcher.schedulers.slurm.commands import Job, parse_job
from launcher.schedulers.slurm.plan import Plan, in_service, plan, release_times, was_cancelled

FIRST = Job(1, "RUNNING", nodes=2)
SUCCESSOR = Job(2, "PENDING", follows=1)
MORE_QUEUED = Job(3, "PENDING", adds_nodes=True)
MORE = Job(3, "RUNNING", nodes=2, adds_nodes=True)


def test_a_new_job_queues_its_successor_and_the_nodes_that_it_lacks():
    assert plan(FIRST, [FIRST], 5, changed=True) == Plan(2, 2, queue_successor=True, queue_nodes=3)


def test_nothing_is_queued_twice():
    assert plan(FIRST, [FIRST, SUCCESSOR, MORE_QUEUED], 5, changed=False) == Plan(2, 2)


def test_a_queued_job_for_the_wrong_nodes_is_replaced():
    todo = plan(FIRST, [FIRST, SUCCESSOR, MORE_QUEUED], 3, changed=True)
    assert todo == Plan(2, 2, cancel=(MORE_QUEUED,), queue_nodes=1)


def test_a_successor_for_too_many_nodes_is_replaced():
    todo = plan(FIRST, [FIRST, SUCCESSOR], 1, changed=True, oversized=True)
    assert todo == Plan(1, 2, cancel=(SUCCESSOR,), queue_successor=True)


@pytest.mark.parametrize(("wanted", "kept"), [(4, [2, 2]), (3, [2, 1]), (2, [2, 0]), (1, [1, 0])])
def test_the_youngest_job_gives_nodes_back_first(wanted, kept):
    jobs = [FIRST, SUCCESSOR, MORE]
    assert [plan(job, jobs, wanted, changed=True) for job in (FIRST, MORE)] == [Plan(n, 4) for n in kept]


def test_a_job_that_outlives_the_leader_takes_over_and_lets_its_successor_keep_its_place():
    jobs = [Job(1, "NODE_FAIL"), Job(2, "PENDING"), MORE]
    assert plan(MORE, jobs, 4, changed=True) == Plan(2, 2, queue_successor=True)


def test_a_node_that_is_set_aside_is_missing_and_its_replacement_is_kept():
    first = in_service(FIRST, ["n1", "n2"], {"n2", "elsewhere"})
    assert plan(first, [first, SUCCESSOR], 2, changed=True) == Plan(1, 1, queue_nodes=1)
    assert plan(MORE, [first, SUCCESSOR, MORE], 2, changed=True) == Plan(1, 3)


def test_a_job_whose_nodes_are_all_set_aside_still_leads_alone():
    jobs = [in_service(FIRST, ["n1", "n2"], {"n1", "n2"}), SUCCESSOR, MORE]
    assert plan(jobs[0], jobs, 4, changed=True) == Plan(0, 2, queue_nodes=2)
    assert plan(MORE, jobs, 4, changed=True) == Plan(2, 2)


@pytest.mark.parametrize(
    ("set_aside", "released"),
    [
        ({"other": 0, "elsewhere": 0}, {"other": 60}),
        ({"batch": 0}, {}),
        ({"batch": 0, "other": 5}, {"batch": 65, "other": 65}),
    ],
    ids=["another node", "the batch host", "all"],
)
def test_a_bad_node_is_released_after_a_minute_and_the_batch_host_only_with_the_job(set_aside, released):
    assert release_times(["batch", "other"], set_aside) == released


@pytest.mark.parametrize(
    ("line", "cancelled"),
    [
        ("7|run|COMPLETING|1|n1|(null)|N/A|0|None|", True),
        ("7|run|COMPLETING|1|n1|(null)|N/A|1|None|", False),
        ("7|run|COMPLETING|1|n1|(null)|2026-01-01T10:24:32|0|None|", False),
        ("7|run|COMPLETING|1|n1|(null)|N/A|0|TimeLimit|", False),
        ("7|run|RUNNING|1|n1|(null)|N/A|0|None|", False),
    ],
    ids=["scancel", "requeue", "preemption", "time limit", "a signal from elsewhere"],
)
def test_only_scancel_counts_as_a_cancel(line, cancelled):
    assert was_cancelled(parse_job(line), restarts=0) == cancelled
