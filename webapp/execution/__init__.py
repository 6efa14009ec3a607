"""Runs jobs: a worker supervises each as a subprocess, under a lease in Postgres."""
