"""Ray Train, on a cluster through Ray Jobs, or on a Ray that is started on this box."""
