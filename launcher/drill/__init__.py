"""`launcher drill`: a user's own task, once calm and once under faults, on this box."""
