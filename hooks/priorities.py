"""The priorities of the built-in hooks, in the order in which they run. Setup goes in the opposite order."""

ROLLBACK = -1100  # No other hook sees the step at which the run goes back.
MERGE_WORKERS = -1000  # All other hooks see the merged network.
LIGHTNING_STATE = -300  # Its other hooks find the batch counted, and the callbacks' state noted.
LR_SCHEDULER = -200
RESTORE_STOP = -200  # A trial that had ended is stopped again before any command is taken.
CONTROL = -100  # A live edit reaches the other hooks of the same step.
# Validation, checkpoints and users' hooks run here, at the default of 0.
EXPORT = 50
THRESHOLD = 60  # It is chosen for the exported weights.
METRICS = 100  # All scores of the step are known by now.
SET = 105  # The step's metrics still show the settings that it was made with.
RUN_FILES = 110
TRACKER = 115  # It sends the files that have just been written.
PROGRESS = 120
END_OF_ROUND = 150  # A population pauses a trial only if nothing else has stopped it.
SIGNALS = 200  # It is set up first and torn down last.
