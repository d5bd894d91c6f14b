"""Copies a run's history to Weights & Biases and TensorBoard.

Each sink is a process of its own that follows the run's folder. So it costs a step nothing, shares no random
generator with the task, and cannot take the training down with it.
"""
