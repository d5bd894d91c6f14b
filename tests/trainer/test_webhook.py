import pytest

from tests.support.written_runs import ended, new_submission
from trainer import webhook as posting
from trainer.run.records import Failure, Outcome


def stored_bytes(run):
    return b"".join(run.folder.storage.read(entry.key) for entry in run.folder.storage.list())


def test_a_run_posts_its_end_once_and_stores_no_url(make_run, webhook):
    (run := make_run(steps=3, notify={"webhook": webhook.url})).fit()
    run.fit()
    (post,) = webhook.posts
    assert post["text"].startswith("probe succeeded at step 3 of 3: loss ")
    assert (post["event"], post["run"], post["url"]) == ("succeeded", "probe", run.folder.url)
    assert b"unguessable" not in stored_bytes(run)


def test_only_the_outcome_that_stands_is_posted_as_text_and_without_secrets(tmp_path, monkeypatch, webhook):
    monkeypatch.setenv("LAUNCHER_WEBHOOK", webhook.url)
    submission = new_submission(tmp_path)
    submission.end(
        Outcome(state="failed", error=Failure(kind="fatal", message=f"<!channel> & {webhook.url}"))
    )
    ended(submission, {})
    assert [post["text"] for post in webhook.posts] == ["run failed: &lt;!channel&gt; &amp; ***"]


@pytest.mark.parametrize(
    ("status", "cause"), [(500, "status 500"), (None, "not answered"), ("away", "refused")]
)
def test_a_webhook_that_fails_changes_nothing(make_run, monkeypatch, capsys, webhook, status, cause):
    monkeypatch.setattr(posting, "PATIENCE_SECONDS", 0.5 if status is None else 60)
    webhook.status = status
    url = "http://127.0.0.1:1/unguessable" if status == "away" else webhook.url
    (run := make_run(steps=3, notify={"webhook": url})).fit()
    warnings = capsys.readouterr().err
    assert cause in warnings and "unguessable" not in warnings
    run.assert_ended_as_if_undisturbed()
