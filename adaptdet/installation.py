"""Turn the errors of a broken installation into one-line messages for the entry points."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from adaptdet_runtime.errors import InputError

TORCHVISION_MISMATCH_PATTERN = re.compile(r"operator torchvision::\w+ does not exist")


@contextmanager
def explain_torchvision_mismatch() -> Iterator[None]:
    """Raise `InputError` if importing torchvision fails in the block because it was built for another torch."""
    try:
        yield
    except (RuntimeError, ImportError) as error:
        # transformers wraps the RuntimeError in an ImportError, so the whole exception chain is searched.
        if not TORCHVISION_MISMATCH_PATTERN.search("".join(traceback.format_exception(error))):
            raise
        raise InputError(
            "The installed torchvision was built for another torch. Install both from one index with: "
            "pip install --force-reinstall torch torchvision"
        ) from None
