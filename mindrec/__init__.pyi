# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from .config import Config
from .data.events import Dataset
from .data.splits import Holdout, rolling_splits, split
from .errors import (
    ConfigError,
    DataError,
    MindrecError,
    MindrecWarning,
    ModelError,
    PlacementConflictError,
    PlacementError,
    TrainingError,
    UpdateRefusedError,
)
from .evaluation.comparison import compare
from .evaluation.outcomes import outcomes
from .evaluation.replay import replay
from .evaluation.scoring import evaluate, summarize
from .evaluation.separation import separation
from .experiment import Experiment, run_experiment
from .io import (
    read_attributes,
    read_dataset,
    read_features,
    read_impressions,
    read_interactions,
)
from .io.demo import demo_data
from .io.movielens import load_movielens
from .models.baselines import (
    EASE,
    BuyAgain,
    ItemKNN,
    LiveTrending,
    Popular,
    Trending,
    tuned_baselines,
)
from .models.recommender import Recommender
from .nn.extractors import register_extractor
from .storage.exporting import export_events
from .storage.facts import drop_events, release_events
from .storage.placements import placement_history, undo_placement
from .storage.versions import rollback, versions
from .version import __version__ as __version__

__all__ = [
    "EASE",
    "BuyAgain",
    "Config",
    "ConfigError",
    "DataError",
    "Dataset",
    "Experiment",
    "Holdout",
    "ItemKNN",
    "LiveTrending",
    "MindrecError",
    "MindrecWarning",
    "ModelError",
    "PlacementConflictError",
    "PlacementError",
    "Popular",
    "Recommender",
    "TrainingError",
    "Trending",
    "UpdateRefusedError",
    "compare",
    "demo_data",
    "drop_events",
    "evaluate",
    "export_events",
    "load_movielens",
    "outcomes",
    "placement_history",
    "read_attributes",
    "read_dataset",
    "read_features",
    "read_impressions",
    "read_interactions",
    "register_extractor",
    "release_events",
    "replay",
    "rollback",
    "rolling_splits",
    "run_experiment",
    "separation",
    "split",
    "summarize",
    "tuned_baselines",
    "undo_placement",
    "versions",
]
