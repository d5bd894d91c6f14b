"""Ready-made tasks, and the readers, networks and metrics that they are built from.

This file imports nothing, so that the launcher can find a recipe's source without torch.
"""
