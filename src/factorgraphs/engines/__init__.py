"""The numerical engines. They work on flat arrays and know no names."""
