"""Keeps a model folder up to date, for `mindrec update` and for a server's trainer.

- `learning` updates the folder's model, and sets aside what the check objects to.
- `retraining` says when to train from scratch on the model's own log, and does that.
- `untrained` makes the model with which a shop starts that has no log yet.
- `watching` finds the new files of a folder, and `tasks` joins all of these for the trainer.
"""
