import base64
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.cli import launcher
from launcher.views.report import charts
from launcher.views.report.page import render_report
from launcher.views.report.timeline import RIGHT, timeline
from tests.support.written_runs import new_submission, train_row, validation_row, write_rows
from trainer.run.records import BadNode, BestScore, Failure, Outcome, Progress

MARKUP = '"><blink title=x>{{ 7 }} & é'
PNG = b"\x89PNG\r\n\x1a\n"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def test_a_real_run_gets_one_page_that_needs_nothing_else(make_run, tmp_path):
    best = [{"metric": "loss", "mode": "min"}]
    run = make_run(steps=20, metrics={"port": 0}, validation={"every": "10 steps", "best": best})
    run.fit()
    output = tmp_path / "new folder" / "report.html"
    assert CliRunner().invoke(launcher, ["report", str(run.path), "-o", str(output)]).exit_code == 0
    page = Page(output.read_text())
    for expected in ("succeeded", "Goodput", "Waiting for data", "Throughput", "second/loss", "best loss"):
        assert expected in page.text
    assert page.values("src") == page.values("href") == []


def test_a_resumed_step_is_drawn_once(tmp_path):
    submission = new_submission(tmp_path)
    write_rows(submission, "history/00000001", [train_row(step, loss=9.0) for step in (1, 2, 3, 4)])
    write_rows(submission, "history/00000002", [{"kind": "rewind", "step": 1}, train_row(2, loss=1.0)])
    assert len(Page(render_report(submission)).values("points")[0].split()) == 2


def test_a_users_text_stays_text(tmp_path):
    submission = new_submission(tmp_path, args={"note": MARKUP})
    failure = Failure(kind="exception", message=MARKUP, traceback=MARKUP, node=MARKUP)
    progress = Progress(step=1, validation={MARKUP: None}, best={MARKUP: BestScore(value=1, step=1)})
    submission.add_failure(failure)
    submission.end(Outcome(state="failed", error=failure, progress=progress))
    write_rows(
        submission, "history/00000001", [train_row(1, **{MARKUP: 1.0}), validation_row(1, {MARKUP: 1})]
    )
    write_rows(submission, "events/a", [{"time": 1001.0, "kind": "crash", "message": MARKUP}])
    submission.run.storage.write("previews/step-000000001/caption.png", MARKUP.encode())
    page = Page(render_report(submission))
    assert "blink" not in dict(page.elements)
    assert page.text.count(MARKUP) >= 8


def test_it_says_which_nodes_were_set_aside_and_why(tmp_path):
    first = new_submission(tmp_path)
    first.set_aside(BadNode(node=MARKUP, host="pod", machine=MARKUP, fault="audit", message=MARKUP, step=7))
    first.set_aside(BadNode(node="suspected", host="b", fault="start", message="", proven=False))
    first.end(Outcome(state="cancelled"))
    kinds = ["balanced", "set-aside", "taken-back", "mended", "rolled-back", "balanced"]
    events = [{"time": 1000.0 + n, "kind": kind, "message": f"{kind} {n}"} for n, kind in enumerate(kinds)]
    write_rows(first, "events/a", events)
    page = Page(render_report(new_submission(tmp_path)))
    assert "blink" not in dict(page.elements)
    assert f"{MARKUP}{MARKUP}audit{MARKUP}" in page.text and "suspected" not in page.text
    assert [event["message"] in page.text for event in events] == [False, *[True] * 5]


def test_the_timeline_marks_a_node_that_was_set_aside_even_if_it_never_trained():
    events = [
        {"kind": "group", "time": 10, "cause": "started", "nodes": ["a"], "message": ""},
        {"kind": "balanced", "time": 20, "message": ""},
        {"kind": "set-aside", "time": 30, "node": "b", "message": "no mount"},
        {"kind": "taken-back", "time": 40, "node": "b", "message": "started"},
    ]
    drawn = timeline(events, row_times=[], failures=[], began=0)
    assert drawn.lanes["a"].spans == [(10, 20)]
    assert drawn.lanes["b"].marks == [(30, "aside", "no mount"), (40, "mended", "started")]
    assert drawn.x(40) == RIGHT


def test_it_embeds_the_first_the_best_and_the_latest_pictures(tmp_path):
    submission = new_submission(tmp_path)
    progress = Progress(step=5, best={"dice": BestScore(value=1, step=3)})
    submission.end(Outcome(state="cancelled", progress=progress))
    for step in range(1, 7):
        submission.run.storage.write(f"previews/step-{step:09d}/masks.png", PNG + bytes([step]))
    pictures = Page(render_report(submission)).values("src")
    assert [base64.b64decode(url.removeprefix("data:image/png;base64,"))[-1] for url in pictures] == [1, 3, 5]


def test_a_run_that_has_not_started_has_a_report(tmp_path):
    assert "no history yet" in Page(render_report(new_submission(tmp_path))).text


def test_the_timeline_shows_who_was_lost_and_the_gap_before_a_restart():
    def group(time, cause, nodes, gone=()):
        gone = [{"node": node} for node in gone]
        return {"kind": "group", "time": time, "cause": cause, "nodes": nodes, "gone": gone, "message": cause}

    events = [group(10, "started", ["a", "b"]), group(20, "lost", ["b"], ["a"]), group(90, "started", ["b"])]
    lanes = timeline(events, row_times=[15, 30, 95], failures=[], began=0).lanes
    assert (lanes["a"].spans, lanes["b"].spans) == ([(10, 20)], [(10, 20), (20, 30), (90, 95)])
    assert [(mark.time, mark.kind) for lane in lanes.values() for mark in lane.marks] == [
        (20, "failure"),
        (30, "failure"),
    ]


@pytest.mark.parametrize("from_zero", [False, True])
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=5))
def test_any_curve_stays_inside_its_chart(from_zero, values):
    chart = charts.line_chart("", {"": list(enumerate(values))}, len(values), from_zero=from_zero)
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in chart.lines[0].points)
    assert 2 <= len(chart.y_ticks) <= 8
