"""Multi-interest recommendation by capsule routing."""

from mindrec.config import Config
from mindrec.data.events import Dataset
from mindrec.data.splits import Holdout, rolling_splits, split
from mindrec.errors import (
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
from mindrec.evaluation.comparison import compare
from mindrec.evaluation.outcomes import outcomes
from mindrec.evaluation.replay import replay
from mindrec.evaluation.scoring import evaluate, summarize
from mindrec.evaluation.separation import separation
from mindrec.experiment import Experiment, run_experiment
from mindrec.io import (
    read_attributes,
    read_dataset,
    read_features,
    read_impressions,
    read_interactions,
)
from mindrec.io.demo import demo_data
from mindrec.io.movielens import load_movielens
from mindrec.models.baselines import (
    EASE,
    BuyAgain,
    ItemKNN,
    LiveTrending,
    Popular,
    Trending,
    tuned_baselines,
)
from mindrec.models.recommender import Recommender
from mindrec.nn.extractors import register_extractor
from mindrec.storage.exporting import export_events
from mindrec.storage.placements import placement_history, undo_placement
from mindrec.storage.versions import rollback, versions
from mindrec.version import __version__ as __version__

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
