"""OGBench's single tasks, and the generator of their "play" data."""
