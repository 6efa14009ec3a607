"""What a run needs from storage, and what a checkpoint says of itself."""
