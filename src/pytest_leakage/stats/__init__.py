"""Estimators and confidence intervals on arrays."""
