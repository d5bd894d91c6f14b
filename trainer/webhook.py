"""Posts a run's news to the URL of `notify.webhook`, which reaches a node as a secret variable."""

import html
import json
import os
import sys
import threading
from collections.abc import Callable

from trainer.config.credentials import WEBHOOK_VARIABLE, secret_masker

PATIENCE_SECONDS = 5.0
"""Less than a worker has to wind up once its run has an outcome."""
_LONGEST_TEXT = 3000


def post(run_url: str, event: str, news: str) -> Callable[[], None]:
    """Starts the post, if there is a webhook. Returns what waits for it. Neither raises."""
    if not (url := os.environ.get(WEBHOOK_VARIABLE)):
        return lambda: None
    name = run_url.rpartition("/")[2]
    # To Slack, <...> is a link or a mention.
    text = html.escape(secret_masker()(f"{name} {news}")[:_LONGEST_TEXT], quote=False)
    body = json.dumps({"text": text, "event": event, "run": name, "url": run_url}).encode()
    thread = threading.Thread(target=_send, args=(url, body), name="webhook", daemon=True)
    thread.start()

    def wait() -> None:
        thread.join(PATIENCE_SECONDS)
        if thread.is_alive():
            _warn(f"it has not answered within {PATIENCE_SECONDS:g} s")

    return wait


def _send(url: str, body: bytes) -> None:
    import urllib.error  # They are slow to import, and few processes post.
    import urllib.request

    try:
        request = urllib.request.Request(
            url, body, {"Content-Type": "application/json", "User-Agent": "elastic-launcher"}
        )
        urllib.request.urlopen(request, timeout=2 * PATIENCE_SECONDS).close()
    except urllib.error.HTTPError as error:
        _warn(f"it answered with status {error.code}")
    except Exception as error:  # Its message may quote the URL.
        cause = getattr(error, "reason", error)
        _warn(getattr(cause, "strerror", None) or type(cause).__name__)


def _warn(cause: str) -> None:
    print(f"WARNING: The post to notify.webhook failed: {cause}", file=sys.stderr, flush=True)
