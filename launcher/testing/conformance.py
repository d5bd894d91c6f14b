"""What every scheduler must do, seen through the command line.

Subclass `SchedulerConformance` as `TestSomething`, and give it a `site` fixture: a `Site`
with room for two nodes. The suite makes four submissions on the scheduler.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from launcher.testing.site import GREETING, SECRET, Site, undisturbed_weights

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(1 + dist.get_rank()))
print(f"rank {dist.get_rank()} sums to {total} with greeting <{os.environ['GREETING']}>")
dist.destroy_process_group()
"""


class SchedulerConformance:
    scales = True
    """Whether `launcher scale` works. If not, it must say so."""

    @pytest.fixture(autouse=True)
    def _leave_nothing_running(self, site: Site) -> Iterator[None]:
        yield
        site.stop()

    def test_a_dry_run_hides_secrets_and_like_doctor_starts_nothing(self, site: Site) -> None:
        site.write_spec(nodes="1-2")
        request = site.submit("--dry-run").stdout
        assert "Trial_run.1" in request
        assert SECRET not in request
        assert site.submit("--dry-run").stdout == request
        site.launcher("doctor", site.spec, "--scheduler", site.scheduler, expect=0)
        assert "There is no run" in site.launcher("status", site.spec, expect=2).stderr

    @pytest.mark.timeout(900)
    def test_a_run_that_is_scaled_cancelled_and_resumed_ends_like_an_undisturbed_one(
        self, site: Site, tmp_path_factory: pytest.TempPathFactory
    ) -> None:
        site.write_spec(nodes="1-2")
        site.submit("--detach")
        status = site.wait_for_training(workers=2)
        assert status["scheduler"] == site.scheduler
        assert "not started twice" in site.submit("--detach", expect=2).stderr

        if self.scales:
            site.launcher("scale", site.spec, 1)
            status = site.wait_for_training(workers=1, beyond=status["step"])
        else:
            assert "cannot be scaled" in site.launcher("scale", site.spec, 1, expect=2).stderr

        site.launcher("cancel", site.spec)
        cancelled = site.status()
        assert (cancelled["state"], cancelled["error"]) == ("cancelled", None)
        assert cancelled["checkpoint_step"] == cancelled["step"] >= status["step"]
        logs = site.logs()
        assert f"greeting <{GREETING}> and token {hashlib.sha256(SECRET.encode()).hexdigest()}" in logs

        steps = cancelled["step"] + 5
        site.write_spec(steps=steps)
        assert f"step {steps}/{steps}" in site.submit("--wait").stdout
        final = site.status()
        assert (final["state"], final["step"], final["submission"]) == ("succeeded", steps, 2)
        assert final["validation"]["loss"] > 0
        assert "has finished" in site.submit("--wait").stdout
        assert site.logs().startswith(logs.partition("\n")[0])
        assert site.weights() == undisturbed_weights(tmp_path_factory.mktemp("undisturbed"), steps)
        if "://" not in final["url"]:
            files = [path for path in Path(final["url"]).rglob("*") if path.is_file()]
            assert not [path for path in files if SECRET.encode() in path.read_bytes()]

    def test_a_plain_torchrun_script_runs_on_two_nodes(self, site: Site) -> None:
        site.write_script(SCRIPT, nodes=2)
        site.submit("--wait")
        assert site.status()["state"] == "succeeded"
        logs = site.logs()
        assert all(f"rank {rank} sums to 3 with greeting <{GREETING}>" in logs for rank in range(2))

    def test_a_crash_beyond_the_budget_fails_the_run_with_its_own_error(self, site: Site) -> None:
        site.write_spec(args={"fail_at": 2}, recovery={"max_failures": 0})
        assert "broken on purpose at step 2" in site.submit("--wait", expect=1).stderr
        status = site.status()
        assert status["state"] == "failed"
        assert "broken on purpose at step 2" in status["error"]["message"]
        assert "after_step" in status["error"]["traceback"]
        assert site.logs().count("Built with greeting") == 1
