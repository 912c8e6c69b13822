"""The built-in hooks. Each is written against the public API, as a user's would be."""

from trainer.hooks.averaging import EMA, SWA
from trainer.hooks.checkpoint import Checkpoint
from trainer.hooks.gradient_check import GradientCheck
from trainer.hooks.maximise import Maximise
from trainer.hooks.merge import Merge
from trainer.hooks.progress import Progress
from trainer.hooks.stopping import EarlyStop, Stop
from trainer.hooks.tensorboard import TensorBoard
from trainer.hooks.torch_schedule import TorchSchedule
from trainer.hooks.values import Log, Metric, RunningMean, Timing

__all__ = [
    "EMA", "SWA", "Checkpoint", "EarlyStop", "GradientCheck", "Log", "Maximise", "Merge", "Metric",
    "Progress", "RunningMean", "Stop", "TensorBoard", "Timing", "TorchSchedule",
]  # fmt: skip
