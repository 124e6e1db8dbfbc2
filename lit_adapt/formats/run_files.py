"""The names of the files that a finished run writes. Planning protects them, and reporting writes them."""

CONFIG_FILE = "config.yaml"
RESULTS_FILE = "results.json"
MARKDOWN_REPORT_FILE = "report.md"
HTML_REPORT_FILE = "report.html"
ERROR_ANALYSIS_FILE = "error-analysis.html"
TABLES_DIRECTORY = "tables"
TRANSFER_PLOT_FILE = "transfer.svg"

REPORT_FILES = (
    MARKDOWN_REPORT_FILE,
    HTML_REPORT_FILE,
    ERROR_ANALYSIS_FILE,
    TABLES_DIRECTORY,
    TRANSFER_PLOT_FILE,
)
"""The files that are rendered from the results."""

TOP_LEVEL_FILES = (CONFIG_FILE, RESULTS_FILE, *REPORT_FILES)
"""All outputs other than the exported models and predictions."""
