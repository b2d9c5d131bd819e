"""Checks of a dataset, alone and against an environment. `pipeline.validate_dataset` runs them all."""
