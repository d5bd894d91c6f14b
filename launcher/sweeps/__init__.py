"""Many trials of one spec. Each is an ordinary run, and the sweep only submits them in turn."""
