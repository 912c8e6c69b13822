"""The built-in hooks. As a user's do, they use only the public API and reach the run only through the registry."""

from trainer.hooks.augmentation import Crop, Flip, Mixup
from trainer.hooks.averaging import EMA, SWA
from trainer.hooks.checkpoint import Checkpoint
from trainer.hooks.gradient_check import GradientCheck
from trainer.hooks.importance import Importance
from trainer.hooks.maximise import Maximise
from trainer.hooks.merge import Merge
from trainer.hooks.mlflow import MLflow
from trainer.hooks.monitoring import Log, Metric, RunningMean, Timing
from trainer.hooks.past import Past
from trainer.hooks.progress import Progress
from trainer.hooks.prune import Prune
from trainer.hooks.rollback import Rollback
from trainer.hooks.scheduled_settings import Set
from trainer.hooks.stopping import EarlyStop, Stop
from trainer.hooks.tensorboard import TensorBoard
from trainer.hooks.threshold import Threshold
from trainer.hooks.torch_schedule import TorchSchedule
from trainer.hooks.wandb import WandB

__all__ = [
    "EMA",
    "SWA",
    "Checkpoint",
    "Crop",
    "EarlyStop",
    "Flip",
    "GradientCheck",
    "Importance",
    "Log",
    "MLflow",
    "Maximise",
    "Merge",
    "Metric",
    "Mixup",
    "Past",
    "Progress",
    "Prune",
    "Rollback",
    "RunningMean",
    "Set",
    "Stop",
    "TensorBoard",
    "Threshold",
    "Timing",
    "TorchSchedule",
    "WandB",
]
