"""How each kind of file is cut into blocks, and a block turned into records."""
