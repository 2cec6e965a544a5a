"""Finds the layers in an autograd graph, and reads their activations and output gradients."""
