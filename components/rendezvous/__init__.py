"""How workers find each other with nothing but the run's folder. docs/architecture.md has the protocol.

A generation is one group. Whoever first claims its number in the folder coordinates it: hosts its c10d
store, and closes its roster. It ends with a verdict in that store, or when the coordinator is gone.
"""
