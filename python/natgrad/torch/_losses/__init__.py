"""Finds the likelihood terms of a loss in its autograd graph."""
