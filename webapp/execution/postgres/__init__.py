"""The trainer's storage protocols, in Postgres."""
