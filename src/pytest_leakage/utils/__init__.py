"""Validation, array and file helpers."""
