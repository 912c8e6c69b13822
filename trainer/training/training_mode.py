"""Decides when the network is put in training mode, and when an `eval()` of the user's stands."""

from torch import nn

from trainer.core.log import logger
from trainer.core.modules import enter_training_mode
from trainer.training.startup_warnings import has_trainable_parameters


class TrainingMode:
    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._has_trained_in_evaluation_mode = False  # in the last `fit`'s last step
        self._reported: set[str] = set()

    def enter(self, is_first_fit: bool) -> None:
        """Inside a network that is in training mode, a layer that the user has put in evaluation mode stays so."""
        network = self.network
        if not network.training:
            if not self._has_trained_in_evaluation_mode:
                enter_training_mode(network)
        elif is_first_fit:
            kept = [each for each in network.modules() if not each.training]
            enter_training_mode(network)  # Its own `train` may do more than set the flags.
            for layer in kept:
                layer.training = False
        if is_first_fit:
            # A pretrained part is in evaluation mode only because `from_pretrained` leaves it so.
            for part in network.modules():
                if hasattr(type(part), "from_pretrained") and not part.training and has_trainable_parameters(part):
                    enter_training_mode(part)

    def note_last_step(self) -> None:
        self._has_trained_in_evaluation_mode = not self.network.training

    def after_eval_by(self, hook: str, prepares_steps: bool) -> None:
        """A hook that follows a step calls `eval()` to test the network, as in a loop that then calls `train()`."""
        if prepares_steps:
            outcome = "it learns with dropout and batch statistics off; end the hook with train(), unless that is meant"
        else:
            enter_training_mode(self.network)
            outcome = 'train() was called; to learn in that mode, call eval() in a hook of "epoch start"'
        if hook not in self._reported:
            self._reported.add(hook)
            logger.warning(f"hook {hook} left the network in evaluation mode, so {outcome}")
