"""Deleting records, and what takes the space."""
