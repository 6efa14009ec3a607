"""Reads and checks run files without Django, for the command line and the launch pages alike."""
