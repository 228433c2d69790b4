"""Read tables and stored vectors. The entry point is `formats.read_table`."""
