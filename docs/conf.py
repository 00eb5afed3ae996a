"""Sphinx's settings for the site, which `make docs` builds."""

import re
from importlib import metadata

project = "graphser"
release = metadata.version("graphser")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["site.css"]

myst_heading_anchors = 4  # the same anchors as a Git host gives
smartquotes_action = "D"  # only dashes, since a docstring's "predict" is a string to copy

default_role = "code"  # a docstring's `name` is code, as in Markdown
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # torch's and Lightning's are for their own sites
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # with their aliases expanded they fill lines, and the docstrings say the same
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def add_navigation(app, name, source):
    """Make the sidebar from the home page: a group for each section, with the pages that its table lists.

    So the map is written once, as plain Markdown. Sphinx warns of a page that is not in it.
    """
    if name != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.splitlines()[0]
        links = re.findall(r"^\| \[(.+?)\]\((\S+\.md)\)", section.replace("`", ""), re.MULTILINE)
        pages = [f"{title} <{path}>" for title, path in links]
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def link_pages(app, what, name, obj, options, lines):
    """Turn a docstring's mention of `docs/PAGE.md` into a link, which is then checked like any other."""
    lines[:] = [re.sub(r"\bdocs/([\w/-]+)\.md", r":doc:`/\1`", line) for line in lines]


def keep_returns_whole(app, what, name, obj, options, lines):
    """Start each `Returns:` with an empty type. Napoleon would take any words before a colon for the type."""
    for number, line in enumerate(lines):
        if line == "Returns:":
            lines[number + 1] = "    : " + lines[number + 1].lstrip()


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", link_pages)
    app.connect("autodoc-process-docstring", keep_returns_whole, priority=400)  # before Napoleon
