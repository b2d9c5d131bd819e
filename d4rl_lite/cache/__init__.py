"""Files that are cached on disk: downloaded datasets and collected random data."""
