"""Which failures end a run, and what `launcher status` then leads with."""

import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from components.lifecycle.budget import backoff_seconds, is_the_nodes_fault, streak
from trainer.run.records import Failure


def crash(step, incident):
    return Failure(kind="exception", message=f"{step} {incident}", step=step, incident=incident)


def test_workers_that_fail_together_count_once_and_real_progress_clears_the_count():
    together = [crash(5, "a"), crash(5, "a"), crash(5, "b")]
    assert streak(together) == [together[0], together[2]]
    assert len(streak([*together, crash(6, "c")])) == 3
    assert [failure.step for failure in streak([*together, crash(15, "c")])] == [15]
    # Going back to a checkpoint and forward again is no progress.
    assert len(streak([crash(50, "a"), crash(3, "b"), crash(45, "c")])) == 3


@pytest.mark.parametrize(
    ("crashes", "in_a_row", "forgiven", "expected"),
    [
        ("a5 a6 a7", 3, 9, True),
        ("a5 a6", 2, 3, False),
        ("a5 a9", 1, 1, True),
        ("a5", 1, 0, False),
        ("b5 a6", 1, 1, False),
        ("a5 b5 a5", 3, 1, False),
    ],
)
def test_a_node_is_blamed_if_it_keeps_failing_where_no_other_has(crashes, in_a_row, forgiven, expected):
    failures = [crash(int(one[1]), str(i)).replace(node=one[0]) for i, one in enumerate(crashes.split())]
    assert is_the_nodes_fault(failures[-1], failures, in_a_row, forgiven) == expected


def test_the_first_restart_is_immediate_and_later_ones_back_off():
    assert [backoff_seconds(crashes) for crashes in (1, 2, 3, 4, 10_000)] == [0, 0.5, 1, 2, 30]


@pytest.mark.services
def test_a_repeating_exception_ends_the_run_everywhere_and_status_leads_with_it(make_run):
    faults = [{"at": "loss", "step": 7, "do": "raise", "times": 1000}]
    run = make_run(resources={"nodes": 2}, args={"faults": faults}, recovery={"max_failures": 2})
    run.submit(expect=1)

    assert not run.processes()
    status = run.status_json()
    assert (status["state"], status["error"]["step"], status["error"]["rank"] in (0, 1)) == (
        "failed",
        7,
        True,
    )
    assert len(streak(run.folder.latest_submission().failures())) == 3
    first, *rest = run.launcher("status").stdout.splitlines()
    assert first.startswith("Error: ValueError: the probe was told to fail (rank ") and "host" in first
    assert any("in act_out" in line for line in rest)


def test_a_task_that_cannot_be_built_ends_the_run(make_run):
    faults = [{"at": "init", "do": "raise", "times": 1000}]
    run = make_run(resources={"workers": 2}, args={"faults": faults}, recovery={"max_failures": 1})
    assert "told to fail" in run.submit(expect=1).stderr
    assert 2 <= run.faults_fired() <= 4


def test_a_non_finite_loss_is_never_retried(make_run):
    run = make_run(resources={"workers": 2}, args={"faults": [{"at": "loss", "step": 7, "do": "nan"}]})
    assert "The training loss became nan" in run.submit(expect=1).stderr
    assert (run.faults_fired(), run.last_step()) == (1, 6)


@pytest.fixture
def memory_limit():
    """A command prefix that runs what follows in a control group with 1.5 GiB."""
    version_1 = Path("/sys/fs/cgroup/memory").is_dir()
    group = Path("/sys/fs/cgroup", "memory" if version_1 else "", f"launcher-test-{uuid.uuid4().hex}")
    group.mkdir()
    (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(1536 * 2**20))
    yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', os.fspath(group / "cgroup.procs")]
    subprocess.run(["rmdir", group], check=False)


@pytest.mark.services
def test_an_out_of_memory_kill_is_named_as_such(memory_limit, make_run):
    faults = [{"at": "loss", "step": 3, "do": "eat_memory"}]
    run = make_run(resources={"workers": 2}, args={"faults": faults}, recovery={"max_failures": 0})
    run.launcher("submit", prefix=memory_limit, expect=1)

    error = run.status().error
    assert (run.faults_fired(), error.kind, error.step) == (1, "oom", 3)
    assert "out of memory" in error.message


def test_a_replacement_that_cannot_start_does_not_end_a_run_that_is_training(make_run):
    run = make_run(held=True, resources={"workers": 2}, recovery={"max_failures": 1})
    run.append_to_task(f"\nif Path({str(run.notes / 'broken')!r}).exists():\n    import no_such_module\n")
    run.start()
    victim = min(run.wait_for_workers(2))
    run.wait_for(lambda: run.status().state == "running", "the run's progress")
    (run.notes / "broken").touch()
    os.kill(victim, signal.SIGKILL)
    run.wait_for(
        lambda: sum("no_such_module" in e["message"] for e in run.events("crash")) >= 3, "three tries"
    )
    (run.notes / "broken").unlink()
    run.wait_for_workers(2)
    run.finish()
    run.assert_ended_as_if_undisturbed()


def test_a_collective_that_always_fails_ends_the_run_with_the_backends_words(make_run):
    run = make_run(resources={"workers": 2}, recovery={"max_failures": 0})
    run.append_to_task(
        """
        def refuse(*_):
            raise RuntimeError("the fabric is miswired")

        torch.distributed.ProcessGroupGloo.allreduce = refuse
        """,
    )
    assert "cannot communicate: the fabric is miswired" in run.submit(expect=1).stderr


def test_collectives_that_always_time_out_end_the_run_although_no_worker_sees_an_error(make_run):
    run = make_run(resources={"workers": 2}, recovery={"max_failures": 0})
    # As with NCCL: a collective stays pending, and another thread ends the generation.
    run.append_to_task(
        """
        from types import SimpleNamespace

        from components.worker import process_group
        from components.rendezvous.messages import Verdict

        def connect(generation, *rest, real=process_group.connect):
            def stall(*_):
                generation.propose(Verdict(cause="lost", detail=process_group.NCCL_TIMED_OUT))
                return SimpleNamespace(wait=lambda _: time.sleep(0.01))

            torch.distributed.ProcessGroupGloo.allreduce = stall
            return real(generation, *rest)

        process_group.connect = connect
        """,
    )
    assert "cannot communicate: an NCCL collective timed out" in run.submit(expect=1).stderr


def test_a_task_may_use_a_process_pool(make_run):
    run = make_run(resources={"workers": 2})
    run.append_to_task(
        """
        import multiprocessing

        with multiprocessing.Pool(2) as pool:
            pool.apply_async(time.sleep, [3600])
            assert pool.apply(abs, [-1]) == 1
        """,
    )
    run.submit()
    assert [event["cause"] for event in run.events("group")] == ["started"]
