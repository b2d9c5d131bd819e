"""The implementation of `python -m experiments.launch`."""
