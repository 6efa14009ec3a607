"""The memory plan: what a run needs on a device, from the model's config alone. Only `reading` needs torch."""
