"""Work on a stored checkpoint that needs torch. The launcher runs it as a process of its own."""
