"""`export` and `load`: a decoder in one file, which runs without torch."""
