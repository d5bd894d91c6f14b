"""What workers compare between steps. The audit, which is part of a step, is in `training.passes`."""
