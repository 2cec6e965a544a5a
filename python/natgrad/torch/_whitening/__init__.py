"""Kronecker whitening, the step that needs only `.grad`. The algorithm is in the Rust core's module `whitening`."""
