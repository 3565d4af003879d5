"""Sphinx's settings. The build uses no network."""

import sys
from pathlib import Path

import embedkit

sys.path.insert(0, str(Path(__file__).parent))

project = "embedkit"
release = embedkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generate_reference"]
exclude_patterns = ["_build"]

html_theme = "furo"
html_show_copyright = False
smartquotes = False  # they would turn an option's two hyphens into a dash

myst_enable_extensions = ["deflist"]
myst_heading_anchors = 3

default_role = "py:obj"
# scikit-learn generates these two, with links into its own manual.
autodoc_default_options = {"exclude-members": "set_fit_request, set_score_request"}
autoclass_content = "both"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore of `coef_`, which would otherwise make a link
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
