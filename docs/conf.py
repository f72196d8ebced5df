"""How `make docs` builds the manual's site. A broken link or anchor fails the build."""

project = "relume"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

# Anchors are spelt as on a code host, so that the same links work on both.
myst_heading_anchors = 4

# Docstrings put code in single backticks.
default_role = "literal"
autodoc_default_options = {"members": True, "member-order": "bysource", "undoc-members": True}
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "relume"
html_show_copyright = False
html_show_sourcelink = False
copybutton_exclude = ".linenos, .gp, .go"
