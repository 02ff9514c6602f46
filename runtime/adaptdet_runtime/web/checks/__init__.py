"""Count checks: sample clips of a line, collect the true counts from a person, and estimate the count error."""
