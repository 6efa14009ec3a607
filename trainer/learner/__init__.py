"""Holds the weights, computes gradients, takes optimizer steps and writes checkpoints."""
