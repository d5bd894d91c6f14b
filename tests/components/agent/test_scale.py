"""Many workers, spare nodes, and many regroups in one process."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.runs import wait_until

pytestmark = pytest.mark.long


def test_sixteen_workers_regroup(make_run):
    run = make_run(held=True, resources={"nodes": "1-2", "workers": 8}, train={"batch_size": 40})
    run.change(recovery={"join_window": "60s", "heartbeat_timeout": "20s"})
    run.start()
    run.wait_for_workers(16)
    dead = run.kill_node("node0")
    run.wait_for_workers(16, without=dead)
    run.finish()

    sizes = [event["world_size"] for event in run.events("group")]
    assert 8 in sizes and sizes[-1] == 16
    assert run.steps_lost() == 0 and not run.events("restored")
    run.assert_ended_as_if_undisturbed()


def test_a_node_beyond_the_maximum_waits_as_a_spare_and_steps_in(make_run):
    run = make_run(held=True, resources={"nodes": 2})
    run.start()
    first = run.wait_for_workers(2)
    command = [sys.executable, "-P", "-m", "components.agent", run.folder.url, "1", "--name", "spare"]
    spare = subprocess.Popen(command, env=run.environment() | {"LAUNCHER_ADDRESS": "127.0.0.1"})
    (waiter,) = run.wait_for(
        lambda: "spare" in run.agents() and run.workers_of("spare"), "the spare's worker"
    )
    run.wait_for(waiter.net_connections, "the spare to sign in")
    assert run.wait_for_workers(2) == first
    assert run.folder.latest_generation() == 1

    dead = run.kill_node("node0")
    assert waiter.pid in run.wait_for_workers(2, without=dead)
    run.finish()
    assert spare.wait(60) == 0
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


def test_a_survivor_of_many_regroups_leaks_nothing(make_run):
    run = make_run(held=True, steps=1000, resources={"workers": 4}, args={"hidden": 4096})
    run.change(recovery={"max_failures": 100}, checkpoint={"every": "10 steps"})
    run.start()
    workers = run.wait_for_workers(4)
    survivor, agent = psutil.Process(min(workers)), run.agents()["node0"]

    def regroup(times):
        """And on until the survivor is a plain member, since a coordinator holds its store as well."""
        nonlocal workers
        while (times := times - 1) >= 0 or survivor == run.coordinator_and_others(workers)[0]:
            victim = min(workers - {survivor.pid})
            os.kill(victim, signal.SIGKILL)
            workers = run.wait_for_workers(4, without={victim})
            run.wait_for_step(run.last_step() + 10)

    def usage():
        return [
            count for process in (survivor, agent) for count in (process.num_threads(), process.num_fds())
        ]

    regroup(2)
    before, memory, processes = usage(), survivor.memory_info().rss, len(run.processes())
    regroup(15)
    # The first store that a process hosts leaves it with libuv's one signal pipe.
    wait_until(
        lambda: all(now <= then + m for now, then, m in zip(usage(), before, (0, 2, 0, 0), strict=True)),
        f"{before}",
    )
    assert survivor.memory_info().rss < 1.1 * memory
    assert len(run.processes()) == processes
    assert run.steps_lost() == 0
