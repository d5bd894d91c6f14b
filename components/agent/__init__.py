"""The one process that every scheduler starts on a node. It never imports torch."""
