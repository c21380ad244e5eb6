"""How far a run has come, and the learning rate that follows from it."""

import time

from mindrec.config import Schedule

WARMUP_STEPS = 30
FINAL_RATE = 0.1


class Budget:
    """A run ends after its epochs or its seconds, whichever are used up first."""

    def __init__(self, schedule: Schedule, started: float, reserve: float = 0.0) -> None:
        """`started` is a `time.monotonic` reading. `reserve` is the time for what follows the last step."""
        self.schedule, self.started, self.reserve = schedule, started, reserve
        self.validation_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def share_done(self, epochs: float) -> float:
        limit = self.schedule.time_budget
        usable = max(limit / 2, 0.98 * limit - self.validation_seconds - self.reserve)
        return max(epochs / self.schedule.epochs if self.schedule.epochs else 0.0, self.seconds / usable)

    def learning_rate(self, step: int, done: float) -> float:
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        return self.schedule.learning_rate * warmup * (1 - (1 - FINAL_RATE) * min(1, done))
