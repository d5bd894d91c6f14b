"""torch's FSDP2, with its collectives carried by groups that can be walked away from."""
