"""The metrics that gates put limits on."""
