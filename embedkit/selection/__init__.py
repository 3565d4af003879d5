"""Scoring heads, comparing them on val, and recommending one."""
