"""The verbs: they read evidence, call an engine and label what it returns."""
