"""Reproducing the tables and figures of LaBonte et al. and Mehta et al."""
