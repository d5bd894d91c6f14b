"""What to say when the launcher that submitted and the package on a node are not the same version."""

import socket

from trainer.errors import ConfigError
from trainer.run.folder import Submission
from trainer.version import own_version


def check_version(submission: Submission) -> str | None:
    """Raises if this version cannot read the submission. Otherwise returns a warning, if one is due."""
    theirs, ours = submission.record.version, own_version()
    if not theirs or not ours or theirs == ours:
        return None
    image = submission.record.spec.get("image")
    place = f"the image {image}" if image and submission.record.scheduler != "local" else socket.gethostname()
    mismatch = f"This run was submitted with elastic-launcher {theirs}, but {place} has {ours}"
    remedy = f"Install {theirs} there, or submit with {ours}."
    try:
        _ = submission.config
    except ValueError as error:
        raise ConfigError(f"{mismatch}, which cannot read its settings. {remedy}\n{error}") from error
    return f"{mismatch}. It goes ahead, since the settings are understood. If it misbehaves: {remedy}"
