"""Variables, factors, evidence, options and results: plain data, with no inference."""
