import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.services
def test_a_live_run_traces_a_few_steps_and_ends_as_if_undisturbed(make_run):
    run = make_run(held=True, resources={"workers": 2})
    run.start()
    run.wait_for_step(12)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(run.launcher, "profile", "--steps", 3, "--top", 100)
        run.wait_for(run.folder.latest_submission().profile_request, "the request")
        # One step for each renewal of the progress, after which rank 0 looks for the request.
        while not asking.done():
            seen = run.status().time
            run.wait_for(lambda seen=seen: asking.done() or run.status().time > seen, "a renewal")
            run.train(1)
    header, *rows, last = asking.result().stdout.splitlines()[1:]
    assert header.split()[0] == "OPERATOR" and any(row.startswith("aten::addmm ") for row in rows)
    trace = json.loads(gzip.decompress(Path(last.rpartition(" ")[2]).read_bytes()))
    assert any(event["name"] == "aten::native_batch_norm" for event in trace["traceEvents"])
    run.finish()
    run.assert_ended_as_if_undisturbed()
    assert "cannot be profiled: its state is succeeded" in run.launcher("profile", expect=2).stderr
