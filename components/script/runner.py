"""Keeps a script running on one node, and tells the run's folder what the trainer otherwise would."""

import contextlib
import signal
import time
from collections.abc import Callable

from components.lifecycle import budget
from components.preparation import Prepared
from components.preparation.node import restore_files
from components.script.diagnosis import follows_from_a_lost_peer
from components.script.status import ScriptStatus
from components.script.torchrun import Ended, Place, Torchrun
from trainer.process.status import Stop
from trainer.run.records import Failure
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher

TICK_SECONDS = 0.05
MOST_ECHOES = 5
"""Of short tries in a row that end in a connection error. Then that error is the real one."""
SHORT_TRY_SECONDS = 60.0
_STOPPING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class ScriptRunner:
    """`stop` says whether the node is to stop and by when. `count` spends the failure budget."""

    def __init__(
        self,
        ready: Prepared,
        name: str,
        nodes_on_host: int,
        publisher: Publisher,
        *,
        log: Callable[[str, str], None],
        stop: Callable[[], tuple[Stop, float]],
        count: Callable[[Failure, int], int],
    ) -> None:
        self._ready, self._name, self._nodes_on_host = ready, name, nodes_on_host
        self._log, self._stop, self._count = log, stop, count
        self._status = ScriptStatus(ready.submission, publisher, lambda text: log(name, text))
        self._restarts, self._echoes = 0, 0

    def run(self) -> None:
        start_at = 0.0
        while not self._stop()[0]:
            if time.monotonic() >= start_at:
                crashes = self._try_once()
                start_at = time.monotonic() + budget.backoff_seconds(crashes)
                self._restarts += 1
            self._status.tick()
            time.sleep(TICK_SECONDS)
        with contextlib.suppress(StorageError):
            self._status.stopped(self._stop()[0])

    def _try_once(self) -> int:
        """Runs torchrun until it exits. Returns the run's crashes so far, if this was one."""
        restore_files()
        torchrun = Torchrun(self._ready, self._name, self._nodes_on_host, self._restarts, self._log)
        started, told, crashes = time.monotonic(), False, 0
        echoes: list[Ended] = []
        try:
            while torchrun.process.poll() is None and time.monotonic() < self._stop()[1]:
                crashes = max(crashes, self._take_reports(torchrun, echoes))
                if self._stop()[0] and not told:
                    torchrun.process.terminate()
                    told = True
                self._status.tick()
                time.sleep(TICK_SECONDS)
        finally:
            torchrun.close()
        crashes = max(crashes, self._take_reports(torchrun, echoes))
        self._status.idle()
        if crashes or self._stop()[0]:
            return crashes
        self._echoes = self._echoes + 1 if time.monotonic() - started < SHORT_TRY_SECONDS else 1
        if echoes and echoes[-1].failure:
            if self._echoes >= MOST_ECHOES:
                return self._count(echoes[-1].failure.replace(time=time.time()), echoes[-1].local_rank)
            self._log(self._name, "The script lost its connection to another worker, and starts again.")
            return 0
        code, lines = torchrun.process.returncode, "".join(f"{line}\n" for line in torchrun.last_lines)
        if code == 0 or -code in _STOPPING_SIGNALS or "SignalException" in lines:
            return 0  # The run is ending, which the agent is about to learn.
        message = f"torchrun exited with code {code}"
        incident = f"torchrun {self._restarts}"
        return self._count(Failure(kind="signal", message=message, traceback=lines, incident=incident), 0)

    def _take_reports(self, torchrun: Torchrun, echoes: list[Ended]) -> int:
        crashes = 0
        for report in torchrun.reports():
            if isinstance(report, Place):
                self._status.started(report)
                continue
            self._status.ended(report)
            if report.failure and not self._stop()[0]:
                if follows_from_a_lost_peer(report.failure):
                    echoes.append(report)
                else:
                    crashes = self._count(report.failure, report.local_rank)
        return crashes
