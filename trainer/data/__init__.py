"""Which samples make which step, and how they get to the device."""
