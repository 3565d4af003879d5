"""All that needs a backbone."""
