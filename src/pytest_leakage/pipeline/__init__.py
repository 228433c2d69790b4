"""Load, detect, crop and embed a probe set, with a cache shared by workers."""
