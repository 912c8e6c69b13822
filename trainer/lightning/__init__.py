"""Trains an unchanged `LightningModule`: its steps become a loss, and its hooks and callbacks become ours.

job.py             puts the parts together, and is the place to start
stand_in.py        what the module finds as `self.trainer`
training_step.py   the loss
loop_hooks.py      the hooks that call the module's and the callbacks', in Lightning's order
evaluation.py      validation and test

Nothing here imports Lightning: `lightning.pytorch` or `pytorch_lightning` is found from the module's class.
"""
