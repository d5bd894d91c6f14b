"""Commands that show runs to a browser or to Prometheus."""

import contextlib
from pathlib import Path

import click

from launcher.commands.observe import run_argument
from launcher.commands.results import file_at
from launcher.runs.status import find_run, find_submission
from trainer.errors import ConfigError
from trainer.storage import open_storage


@click.command("report")
@run_argument
@click.option(
    "--output",
    "-o",
    metavar="FILE.html",
    help="Default: <name>-report.html here.",
)
def report_command(run: str, output: str | None) -> None:
    """Writes one self-contained HTML page about a run, live or over."""
    from launcher.views.report.page import render_report

    submission = find_submission(run)
    page, path = render_report(submission), file_at(output or ".", f"{submission.run.name}-report.html")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    print(f"Wrote {path}")


@click.command("monitor")
@click.argument("locations", metavar="[STORAGE]...", nargs=-1)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9399, show_default=True, help="0 takes a free one."
)
@click.option("--address", default="127.0.0.1", show_default=True, help="What to listen on.")
def monitor_command(locations: tuple[str, ...], port: int, address: str) -> None:
    """Tells Prometheus where the live runs are, on any scheduler.

    It serves HTTP service discovery for each storage location, or a spec's. Default: runs/ here.
    """
    from launcher.runs.discovery import discovery_server, target_groups
    from trainer.reporting.metrics.server import host_and_port

    urls = [find_run(one).url.rpartition("/")[0] if Path(one).is_file() else one for one in locations]
    storages = [open_storage(url).impatient() for url in urls or ["runs"]]
    nodes = len(target_groups(storages))
    with discovery_server(storages, address, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Watching {', '.join(storage.url for storage in storages)}. Live nodes now: {nodes}.")
        print("Give Prometheus this scrape config:\n\n  - job_name: elastic-launcher\n    http_sd_configs:")
        url = f"http://{host_and_port(address, server.port)}/targets"
        print(f"      - url: {url}\n        refresh_interval: 5s", flush=True)
        server.serve_forever()
