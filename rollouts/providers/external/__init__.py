"""Agents in their users' own processes, which claim tasks over REST."""
