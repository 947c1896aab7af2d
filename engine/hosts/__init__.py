"""Adapters for the programs that own the model."""
