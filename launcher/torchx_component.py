"""The TorchX component: `torchx run -s SCHEDULER launcher.train --spec spec.yaml`.

It lives here, not in `components`, because it reads a spec and freezes code. Its replicas run
`components.torchx_node`. TorchX takes every function of this module for a component, imported ones too.
"""

# TorchX's linter knows only typing.List and typing.Optional.
# ruff: noqa: UP006, UP035, UP045

import sys
from pathlib import Path
from typing import List, Optional

from torchx import specs

from launcher.runs import torchx_app
from trainer.errors import ConfigError, FatalError
from trainer.storage import StorageError


def train(
    *overrides: str,
    spec: str,
    mounts: Optional[List[str]] = None,
    h: Optional[str] = None,
    python: Optional[str] = None,
    max_retries: Optional[int] = None,
) -> specs.AppDef:
    """Trains or resumes an elastic-launcher spec, with one replica per node.

    Args:
        overrides: keys to override, such as train.duration=20epochs
        spec: the spec file
        mounts: mounts in TorchX's form, such as type=bind,src=/data,dst=/data,readonly
        h: a named resource of TorchX, in place of the spec's cpus, gpus and memory
        python: the interpreter on the nodes. Default: python with an image, else this one
        max_retries: how often TorchX restarts a replica. Default: recovery.max_failures
    """
    options = torchx_app.Options(mounts or [], h, python, max_retries, dry_run="--dryrun" in sys.argv)
    try:
        return torchx_app.app_for(Path(spec), overrides, options)
    except (FatalError, StorageError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)  # As TorchX itself does for a bad argument.
