"""Gets a node ready to run a submission. Nothing here imports torch."""

from components.preparation.node import Prepared, prepare
from components.preparation.setup_commands import Interrupted
from components.preparation.versions import check_version

__all__ = ["Interrupted", "Prepared", "check_version", "prepare"]
