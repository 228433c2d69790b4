"""Gate specifications, requests and settings. Imports only the standard library."""
