"""`Merger`, the built-in mergers, and what goes with merging: alignment, soups and statistics."""

from trainer.mergers.alignment import align
from trainer.mergers.basic import AverageMerger, MaxMerger, SlerpMerger, WeightedMerger
from trainer.mergers.choosing import as_merger
from trainer.mergers.files import merge_files
from trainer.mergers.merger import Merger, MultiMerger
from trainer.mergers.mismatches import check_against_run
from trainer.mergers.running import RunningAverage
from trainer.mergers.soup import greedy_soup
from trainer.mergers.statistics import recompute_statistics
from trainer.mergers.task_vectors import DareMerger, TaskArithmeticMerger, TiesMerger

__all__ = [
    "AverageMerger", "DareMerger", "MaxMerger", "Merger", "MultiMerger", "RunningAverage", "SlerpMerger",
    "TaskArithmeticMerger", "TiesMerger", "WeightedMerger", "align", "as_merger", "check_against_run",
    "greedy_soup", "merge_files", "recompute_statistics",
]  # fmt: skip
