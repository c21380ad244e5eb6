"""Saves and loads models: their versions are files in a folder, and their facts are in a database.

- `folder` writes a folder's files atomically, and `model_files` says what a version's files hold.
- `versions` lists the kept versions and switches between them. `migrations` reads older formats.
- `store` is the database of facts. It rests on `tables`, `database` (connections) and
  `transaction` (revisions and rows). `records` has what it holds beside a `Batch`.
- `facts` finds a folder's store and applies it to a model. `saving` joins all of these.
"""
