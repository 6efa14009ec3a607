"""What is measured of a step, and when that ends a run early."""
