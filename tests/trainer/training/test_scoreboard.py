from tests.support.runs import assert_same_bits


def test_a_resume_that_no_longer_tracks_a_score_keeps_its_best_checkpoint(make_run):
    best = [{"metric": "samples", "mode": "max"}]  # It never changes, so the first stays the best.
    run = make_run(steps=4, validation={"every": "2 steps", "best": best}, checkpoint={"keep": 1})
    run.fit()
    earlier = run.state("best")
    run.change(train={"duration": "8 steps"}, validation={"best": []})
    run.fit()
    assert run.checkpoint_steps() == [2, 8]
    assert_same_bits(run.state("best"), earlier)

    run.change(train={"duration": "10 steps"}, validation={"best": [{"metric": "loss", "mode": "min"}]})
    run.fit()
    assert (run.state("best")["step"], run.state("best:samples")["step"]) == (10, 2)
