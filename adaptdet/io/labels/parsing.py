"""What all label readers share: size limits, one-line errors, and the names of classes."""

import csv
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptdet_runtime.errors import InputError

MAX_TABLE_BYTES = 2 * 10**9  # About 40 million MOT rows.
MAX_DOCUMENT_BYTES = 500 * 10**6  # For formats that are parsed whole.
ENCODING = "utf-8-sig"

PERSON_CLASSES = frozenset({"person", "persons", "pedestrian", "pedestrians", "ped", "human", "humans"})
IGNORED_CLASSES = frozenset(
    {
        "people",
        "person?",
        "crowd",
        "ignore",
        "ignored",
        "ignore region",
        "ignored region",
        "ignored regions",
        "dontcare",
    }
    | {"person on vehicle", "static person", "distractor", "reflection"}  # MOTChallenge's
)
IGNORE_FLAGS = ("iscrowd", "is_crowd", "ignore", "ignored")  # Attributes of one box


@contextmanager
def guard_parsing(path: Path, kind: str, max_bytes: int | None = None) -> Iterator[None]:
    """Check that the file is at most `max_bytes`, and convert parsing errors to an `InputError` that names `kind`."""
    max_bytes = max_bytes or MAX_DOCUMENT_BYTES
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise InputError(f"{path} is {size / 1e6:,.0f} MB, past the limit of {max_bytes / 1e6:,.0f} MB. Split it.")
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. If it is {kind}, save it as UTF-8.") from None
    except KeyError as error:
        raise InputError(f"{path} is not {kind}: {error} is missing.") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        SyntaxError,
        OverflowError,
        RecursionError,
        csv.Error,
    ) as error:
        raise InputError(f"{path} is not {kind}: {str(error).partition(chr(10))[0][:300].rstrip('.')}.") from None


def map_ignored_classes(names: Collection[str], source: object) -> dict[str, bool]:
    """Map each person or ignore class to whether it marks an ignore region. Other classes are omitted.

    Raises:
        InputError: none of `names` is a person class.
    """
    normalised_names = {name: name.strip().casefold().replace("_", " ") for name in names}
    if names and PERSON_CLASSES.isdisjoint(normalised_names.values()):
        listed_names = ", ".join(map(repr, sorted(normalised_names)[:8]))
        raise InputError(
            f"{source} has no class named person or pedestrian, only {listed_names}. Rename the one for people."
        )
    return {
        name: kind in IGNORED_CLASSES
        for name, kind in normalised_names.items()
        if kind in PERSON_CLASSES | IGNORED_CLASSES
    }


def parse_flag(flag: object) -> bool:
    """Parse a flag written as a number, a boolean or a word."""
    word = str(flag).strip().casefold()
    if word not in ("none", "", "0", "0.0", "false", "no", "1", "1.0", "true", "yes"):
        raise ValueError(f"a flag is {flag!r}, which is neither true nor false")
    return word in ("1", "1.0", "true", "yes")
