"""Readers for each dataset format. All but OGBench's return arrays in D4RL's layout."""
