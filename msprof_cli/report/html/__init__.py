"""The report as one web page that needs no network."""

from msprof_cli.report.html.page import notebook_html, render_html

__all__ = ["notebook_html", "render_html"]
