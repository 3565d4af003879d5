"""Which methods have a special standing when `probe` recommends one."""

# These win where val cannot tell them from the best: they need no tuning, and use every label.
PREFERRED = ("auto",)
