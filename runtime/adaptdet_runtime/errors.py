"""The one exception that means "fix the input", and the rule that no message holds a password."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches

NOT_AN_ADDRESS = (
    "This takes a file, not an address. Use `adaptdet adapt --record`, `adaptdet detect` or `adaptdet watch`."
)
# Also as people mistype one: with one slash, or with no scheme before the user, the host or a query that logs in.
ADDRESS = re.compile(
    r"://|\b(?:rts?ps?|rtmps?|https?|mqtts?)(?::[/\\]|;?//|:\S*@)|(?:^|[\s=/'\"])[^\s/\\:@=]+:(?![/\\])[^\s]*@[^\s@]"
    r"|[?&/_](?:pass(?:word|wd)?|pwd|token|secret|key)=",
    re.IGNORECASE,
)


class InputError(ValueError):
    """A file or setting that cannot be used. The message is one line: the input, the fault and the way out."""


def looks_like_address(text: object) -> bool:
    """Return whether the text may be a network address, and so may hold a password."""
    return bool(ADDRESS.search(str(text)))


def redact_addresses(text: str) -> str:
    """Return the text with every word that may hold a password replaced. A bare scheme and host stay."""
    bare_host = re.compile(r"\w+://[\w.\-\[\]]*(?::\d+)?[.,:]?")
    return re.sub(
        r"\S+",
        lambda word: "<address>" if ADDRESS.search(word[0]) and not bare_host.fullmatch(word[0]) else word[0],
        text,
    )


def check_range(name: str, value: float | None, low: float, high: float = math.inf, above: bool = False) -> None:
    """Raise `InputError` unless `value` is None, or a finite number from `low` (or `above` it) to `high`."""
    if value is None or (math.isfinite(value) and (low < value if above else low <= value) and value <= high):
        return
    limits = {f"{'above' if above else 'at least'} {low:g}": low, f"at most {high:g}": high}
    requirement = " and ".join(text for text, limit in limits.items() if math.isfinite(limit))
    raise InputError(f"{name} must be {requirement or 'a finite number'}, but is {value}.")


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of the `known` words, with a leading space, or an empty string."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(known), 1, 0.7))


def get_first_line(error: Exception) -> str:
    """Return the first line of an error's message, or the name of its type."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def check_numbers(settings: object, signed: Iterable[str] = (), prefix: str = "") -> None:
    """Raise `InputError` for a dataclass field that is not finite, or is negative and not among the `signed` ones."""
    for name, value in vars(settings).items():
        if isinstance(value, int | float):
            check_range(prefix + name, value, -math.inf if name in signed else 0)
