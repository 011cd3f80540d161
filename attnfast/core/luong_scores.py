"""The names of Luong's scores, apart from the layer so that a config is checked without torch."""

SCORES = ("dot", "general", "scaled_dot", "scaled_general", "concat", "location")
