"""Applications. Each speaks the language of its field, and has `to_graph`."""
