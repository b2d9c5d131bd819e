"""The parts of `experiments.report` and `experiments.results`: grouping runs, statistics, tables and figures."""
