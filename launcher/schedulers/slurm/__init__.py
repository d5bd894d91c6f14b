"""SLURM. `scheduler` runs where the user is, and `allocation` on the batch host of each job."""
