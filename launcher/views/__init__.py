"""How runs are shown: in a terminal, and as a web page."""
