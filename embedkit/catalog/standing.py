"""Which methods have a special standing when `probe` recommends one."""

# The first of these that can run stands for the head in use.
CURRENT = ("erm", "linear")

# These win where val cannot tell them from the best: they need no tuning, and use every label.
PREFERRED = ("auto",)
