"""This machine. Each node is an agent process of its own, kept running by a supervisor."""
