"""Connects replayed losses to the Fisher structures and step-size rules of the Rust core."""
