"""`Merger`, the built-in mergers, and the tools around them: alignment, soups and batch norm's statistics."""

from trainer.mergers.alignment import align
from trainer.mergers.batch_norm import recompute_statistics
from trainer.mergers.compatibility import check_against_run
from trainer.mergers.factory import as_merger
from trainer.mergers.files import merge_files
from trainer.mergers.interpolation import AverageMerger, SlerpMerger, WeightedMerger
from trainer.mergers.maximum import MaxMerger
from trainer.mergers.merger import Merger, MultiMerger
from trainer.mergers.running_average import RunningAverage
from trainer.mergers.soup import greedy_soup
from trainer.mergers.task_vectors import DareMerger, TaskArithmeticMerger, TiesMerger

__all__ = [
    "AverageMerger",
    "DareMerger",
    "MaxMerger",
    "Merger",
    "MultiMerger",
    "RunningAverage",
    "SlerpMerger",
    "TaskArithmeticMerger",
    "TiesMerger",
    "WeightedMerger",
    "align",
    "as_merger",
    "check_against_run",
    "greedy_soup",
    "merge_files",
    "recompute_statistics",
]
