"""The default method with only the bundled teachers."""

from benchmarks.distillation import score_seeds
from benchmarks.measure import Options, print_table
from benchmarks.splits import select_splits


def run(options: Options) -> None:
    """Print the accuracy on later footage with downloads forbidden."""
    rows = ((split.name, *score_seeds(split, options, offline=True)) for split in select_splits(options))
    print_table(f"With no download, {options.seeds} seeds", ("split", "AP", "F1 at its threshold", "best F1"), rows)
