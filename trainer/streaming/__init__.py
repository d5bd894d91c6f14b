"""Datasets that read users' files where they are, a block at a time.

`files` finds and reads them, `formats` cuts them into blocks of records, `preparation` does what is needed
once for all workers, and `cache` keeps blocks on the node. Only the datasets themselves import torch.
"""
