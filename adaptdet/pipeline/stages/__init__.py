"""The stages of a run, in order: preparation, training, baseline, evaluation and reporting.

`adaptdet.pipeline.adaptation` connects them. A stage reads only its arguments, and writes only under the directories
among them.
"""
