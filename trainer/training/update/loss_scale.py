"""The factor that keeps fp16 gradients from underflowing. It follows the rule of torch's `GradScaler`.

That class keeps the factor on the device, where logging it is a wait. Here the host knows of an overflow
anyway, from the gradient's norm.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_GROWTH_INTERVAL = 2000
_SMALLEST, _LARGEST = 2.0**-14, 2.0**127


@dataclass
class LossScale:
    enabled: bool = False
    _scale: float = 2.0**16
    _good_steps: int = 0

    @property
    def factor(self) -> float:
        return self._scale if self.enabled else 1.0

    @property
    def can_back_off(self) -> bool:
        """A gradient that is not finite even at the smallest scale is no overflow."""
        return self.enabled and self._scale > _SMALLEST

    def update(self, *, overflowed: bool) -> None:
        if not self.enabled:
            return
        self._good_steps += 1
        if overflowed:
            self._scale, self._good_steps = self._scale / 2, 0
        elif self._good_steps >= _GROWTH_INTERVAL:
            self._scale, self._good_steps = min(2 * self._scale, _LARGEST), 0

    def state_dict(self) -> dict[str, Any]:
        """With `GradScaler`'s keys, which are part of the stored format."""
        rule = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": _GROWTH_INTERVAL}
        return {"scale": self._scale, **rule, "_growth_tracker": self._good_steps} if self.enabled else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved:
            self._scale, self._good_steps = saved["scale"], saved["_growth_tracker"]
