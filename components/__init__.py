"""What wraps the trainer on a node."""

import trainer  # noqa: F401 (it makes the module paths of earlier releases importable)
