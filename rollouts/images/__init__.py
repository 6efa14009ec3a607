"""Images: the value, its reference in JSON, and messages that hold some."""
