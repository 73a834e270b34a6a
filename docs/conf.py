"""Sphinx's settings. The site is the README, the pages of docs/ and the notebooks.

sphinx-build -W -c docs . build/site
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project, root_doc = "nlm_jax", "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "generated"]

html_theme, html_title = "furo", project
html_show_copyright = html_copy_source = False
html_static_path, html_css_files = ["site/site.css"], ["site.css"]
html_additional_pages, templates_path = {"index": "index.html"}, ["site"]

myst_heading_anchors = 4  # The pages link to headings as GitHub names them.
myst_enable_extensions = ["dollarmath"]
nb_execution_mode, nb_execution_timeout, nb_execution_raise_on_error = "force", 900, True
nb_execution_in_temp = True
nb_output_stderr = "remove"  # It has the progress of training, with the paths of the machine.
nb_code_prompt_show, nb_code_prompt_hide = "Show the answer", "Hide the answer"

default_role = "code"  # A docstring's backticks mean what they do in Markdown.
autodoc_member_order, autodoc_preserve_defaults = "bysource", True
python_maximum_signature_line_length, python_use_unqualified_type_names = 88, True
