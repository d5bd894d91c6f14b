"""How what `evaluate` returns or keeps reaches `summarize`."""
