"""What each kind of job does in its subprocess: one module, named after its model, with a `perform`."""
