"""Rows, groups, splits, heads, tasks and metrics. Nothing here reads a file or runs a backbone."""
