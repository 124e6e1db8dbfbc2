"""Whether a model's own code may run. It is not a setting, so no recipe or saved run can enable it."""

import os

TRUST_VARIABLE = "LIT_ADAPT_TRUST_REMOTE_CODE"


def is_remote_code_trusted() -> bool:
    """Return whether the environment allows the code in a model's directory to run."""
    return os.environ.get(TRUST_VARIABLE) == "1"
