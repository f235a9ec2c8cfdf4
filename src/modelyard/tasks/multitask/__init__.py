"""Several heads on one backbone, and each kind of head alone. Private."""
