"""The `external` provider's routes: agents claim tasks and call the model through the web server."""
