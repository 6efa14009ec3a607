"""From scored groups to a loss: advantages, the batch, its packs, and the objectives."""
