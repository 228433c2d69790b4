"""Probe sets, embeddings and predictions, with their labels."""
