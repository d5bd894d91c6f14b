import io
import time

import pytest
from click.testing import CliRunner
from rich.console import Console

from launcher.cli import launcher
from launcher.runs.status import RunStatus
from launcher.views.watching import plot, screen
from tests.support.written_runs import new_submission, train_row, validation_row
from trainer.run.records import Ledger, Outcome, Progress

STATUS = RunStatus(
    name="run", url="runs/run", scheduler="local", submission=1, state="running", step=500, total_steps=900
).replace(ledger=Ledger(seconds={"compute": 3, "recovery": 1}))
HISTORY = [*(train_row(step, loss=1 / step) for step in range(1, 501)), validation_row(500, {"[/b]": 0.5})]
EVENTS = [
    {"time": time.time(), "kind": "crash", "message": f"[/red]\x1b[2J {index}\nmore"} for index in range(30)
]


def drawn(width, height, history=HISTORY):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(screen(STATUS, history, EVENTS, (width, height)))
    return console.file.getvalue()


def test_it_shows_curves_and_the_latest_events_with_their_text_as_text():
    text = drawn(100, 30)
    for expected in ("step 500/900", "goodput 75%", "loss 0.002", "validation [/b] 0.5", "[/red] 29 more"):
        assert expected in text
    assert "\x1b" not in text


@pytest.mark.parametrize("size", [(80, 24), (200, 60), (40, 16), (20, 8)])
@pytest.mark.parametrize("history", [HISTORY, HISTORY[:1], []], ids=["long", "one row", "empty"])
def test_it_fits_the_terminal(size, history):
    assert len(drawn(*size, history).splitlines()) < size[1]


def test_a_falling_curve_goes_from_top_left_to_bottom_right():
    assert plot([(0, 1.0), (1, 0.0)], width=4, height=2) == ["⠑⢄  ", "  ⠑⢄"]


def test_it_ends_with_the_run(tmp_path):
    submission = new_submission(tmp_path)
    submission.end(Outcome(state="succeeded", progress=Progress(step=9, total_steps=9)))
    result = CliRunner().invoke(launcher, ["status", submission.run.url, "--watch"])
    assert (result.exit_code, result.output.strip()) == (0, "succeeded  step 9/9")
