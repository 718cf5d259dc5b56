"""The report as one web page that needs no network."""

from msprof_cli.report.html.page import render_html

__all__ = ["render_html"]
