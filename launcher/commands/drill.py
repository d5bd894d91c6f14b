"""The command that puts a user's own task through faults."""

import dataclasses
import json
import sys
from collections.abc import Collection
from pathlib import Path

import click

from launcher.commands.observe import json_option, set_option
from launcher.commands.start import spec_argument
from launcher.drill.faults import AILMENTS, ALL_FAULTS, COMMON_FAULTS, FLIPS, FaultResult
from launcher.drill.rehearsal import Findings, choose_faults, drill, gpus_for
from launcher.spec.model import load_spec
from launcher.views import display
from trainer.config.units import number_of

_HIDDEN_STATE = (
    "The task has randomness or state that the trainer cannot see: look for a private random generator, "
    "or for something that changes in loss() or is missing from state_dict()."
)


@click.command("drill")
@spec_argument
@set_option
@click.option("--faults", "count", type=click.IntRange(min=1), default=4, show_default=True, help="How many.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice([*ALL_FAULTS, "all"]),
    help=f"Which faults to draw from. Default: {', '.join(COMMON_FAULTS)}.",
)
@click.option(
    "--nodes",
    type=click.IntRange(min=2),
    help="Of one worker each. Default: 3, or under train.shards as many replicas as the faults need.",
)
@click.option("--seed", default=0, show_default=True, help="Decides the faults and their victims.")
@json_option
def drill_command(
    spec_path: Path,
    overrides: tuple[str, ...],
    count: int,
    kinds: tuple[str, ...],
    nodes: int | None,
    seed: int,
    as_json: bool,
) -> None:
    """Trains a few steps of a spec twice in scratch storage, calmly and under faults, and compares.

    It exits with 0 if no step was lost and the weights, all other state and the scores match in every bit.
    """
    spec = load_spec(spec_path, overrides)
    shards, impossible = spec.shards, dict[str, str]()
    if (
        spec.train and spec.train.compile
    ):  # Without the same bits, a flipped one cannot be told from rounding.
        impossible |= dict.fromkeys(FLIPS, "train.bitwise, which cannot go with train.compile")
    if shards > 1:
        impossible["slow-node"] = "train.balance, which cannot go with train.shards"
    if refused := impossible.keys() & set(kinds):
        raise click.UsageError(f"{min(refused)} needs {impossible[min(refused)]}.")
    possible = [fault for fault in ALL_FAULTS if fault not in impossible]
    faults = choose_faults(possible if "all" in kinds else kinds or COMMON_FAULTS, count, seed)
    nodes = _enough_nodes(nodes, shards, faults)
    stream = sys.stderr if as_json else sys.stdout
    gpus = len(set(gpus_for(spec, nodes)))
    sharing = f", which share {number_of(gpus, 'GPU')}" if 0 < gpus < nodes else ""
    print(
        f"Drilling {spec.name}: once calm on {number_of(shards, 'node')}, "
        f"then with {number_of(count, 'fault')} on {nodes}{sharing}",
        file=stream,
        flush=True,
    )

    def tell(blow: FaultResult) -> None:
        victim = "" if blow.rank is None else f" (rank {blow.rank})"
        after = f"after {blow.pause:.2f} s, {number_of(blow.steps_lost, 'step')} lost"
        cost = f"next step {after}"
        if blow.fault in AILMENTS:
            cost = f"found {after}: {blow.found}"
            cost = display.printable(cost) if blow.found else "the run did not name the node"
        print(f"  step {blow.step:>3}  {blow.fault + victim:<24}{cost}", file=stream, flush=True)

    findings = drill(spec, spec_path.parent.resolve(), faults, nodes=nodes, seed=seed, tell=tell)
    if as_json:
        print(json.dumps(dataclasses.asdict(findings) | {"passed": findings.passed}, indent=2))
    else:
        print(_conclusion(findings))
    sys.exit(0 if findings.passed else 1)


def _enough_nodes(asked: int | None, shards: int, faults: Collection[str]) -> int:
    needs = {"kill-two": "a survivor", "flip-bit": "a majority"}
    demanding = [fault for fault in needs if fault in faults]
    least = shards * (3 if demanding else 2)
    if asked is None:
        return max(3, least)
    if demanding and asked < least:
        raise click.UsageError(f"{demanding[0]} needs {needs[demanding[0]]}, so at least {least} nodes.")
    if asked < least or asked % shards:
        raise click.UsageError(f"--nodes must be a multiple of train.shards, and at least {least}.")
    return asked


def _conclusion(findings: Findings) -> str:
    if findings.error:
        return f"{display.printable(findings.error)}\n{_HIDDEN_STATE}"
    after = f"After {findings.steps} steps and a restart"
    if findings.identical:
        return f"{after} the weights match the calm run's in every bit, as do all other state and the scores."
    others = [path for path in findings.differing if not path.startswith(("model/", "optimizer/"))]
    found = (
        [f"the weights differ by up to {findings.largest_difference:.3g}"]
        if findings.largest_difference
        else []
    )
    if others := others if found else findings.differing:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        found.append(f"these differ: {display.printable(', '.join(others[:3]))}{more}")
    difference = f"{after} {', and '.join(found)}."
    if not findings.bitwise:
        return f"{difference} With train.compile they can agree only within rounding."
    return f"{difference} {_HIDDEN_STATE}"
