"""Copies of the state, for another worker or for a save. A large one is made while a step computes."""
