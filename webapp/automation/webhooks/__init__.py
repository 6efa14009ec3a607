"""Webhooks: `collecting` turns runs' stored events into deliveries, and the `dispatcher` sends them."""
