"""Commands that show runs to a browser or to Prometheus."""

import contextlib

import click

from launcher.commands.observe import run_argument
from launcher.runs.finding import find_storage, find_submission
from launcher.views.files import file_at, write_page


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
    write_page(
        render_report(submission), path := file_at(output or ".", f"{submission.run.name}-report.html")
    )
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

    storages = [find_storage(one).impatient() for one in locations or ["runs"]]
    nodes = len(target_groups(storages))
    with discovery_server(storages, address, port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Watching {', '.join(storage.url for storage in storages)}. Live nodes now: {nodes}.")
        print("Give Prometheus this scrape config:\n\n  - job_name: elastic-launcher\n    http_sd_configs:")
        url = f"http://{host_and_port(address, server.port)}/targets"
        print(f"      - url: {url}\n        refresh_interval: 5s", flush=True)
        server.serve_forever()
