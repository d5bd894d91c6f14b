"""What an agent tells a worker that it starts."""

from dataclasses import dataclass

from components.rendezvous.network import Node
from trainer.run.records import Submitted


@dataclass(frozen=True)
class Assignment:
    run_url: str
    submitted: Submitted
    node: Node
    member_id: str
    local_rank: int
    workers_on_host: int
