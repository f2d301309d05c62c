import re


def read_report(output_directory):
    """Return the report without its notebooks' code, which holds every sentence that a report can print."""
    html = (output_directory / "report.html").read_text(encoding="utf-8")
    return re.sub(r'<div class="code">.*?</pre></div>\s*</div>', "", html, flags=re.DOTALL)
