"""The variables that every worker gets, unless the spec or the node sets them."""

WORKER_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    # The order of a set of strings, and so a vocabulary built from one, must be the same on every worker.
    "PYTHONHASHSEED": "0",
    # c10d warns with a C++ stack trace whenever a peer goes, which would bury the real cause.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
