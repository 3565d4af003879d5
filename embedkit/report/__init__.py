"""Presenting results: tables for the terminal, the HTML report, the labelling page and the model card."""
