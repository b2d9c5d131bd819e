"""Runs the scripts as commands, and turns their run directories into the paper's tables and figures."""
