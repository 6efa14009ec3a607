"""What all jobs have in common: a status, a lease, and the devices that they need."""
