"""Classifiers that predict the group from a vector, and their cross-fitting."""
