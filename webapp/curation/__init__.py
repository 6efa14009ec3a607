"""Better training data from what runs have stored: pass rates of tasks, and demonstrations."""
