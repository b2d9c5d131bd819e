"""Conversion of a dataset's rows to transitions: episode boundaries, reset rows and padding."""
