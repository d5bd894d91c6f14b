"""The sections of a spec that belong to one scheduler. They import no client library."""
