"""The trained topic tower in NumPy, for a few histories on a CPU.

For so few, the tower's time is the fixed cost of its operations, which is several times lower in
NumPy than in torch. `TopicTower` is the reference, and its docstring has the formulas.
"""

import numpy as np

from mindrec.data.sequences import Sequences
from mindrec.nn.layers import MIN_LENGTH
from mindrec.nn.topics import SAME_TOPIC, SHARPNESS, TopicTower

NORM_EPSILON = 1e-5  # that of `torch.nn.LayerNorm`


class NumpyTopicTower:
    """Computes `Interests.searchable` as a `TopicTower` does, with the weights that it has now."""

    def __init__(self, tower: TopicTower) -> None:
        self.architecture = tower.architecture
        self.reach = tower.reach
        self.clicks_needed = tower.clicks_needed.numpy()
        self.weights = {name: value.numpy().copy() for name, value in tower.state_dict().items()}
        prior = self.weights.get("prior", np.zeros((tower.reach, 2), np.float32))
        self.priors = np.exp(prior[::-1].T)  # [2, reach]: slow and fast, the newest click last

    def __call__(self, table: np.ndarray, histories: Sequences, profiles: np.ndarray) -> np.ndarray:
        """Return `[users, K, dim]`, from the item vectors and histories in `reading_order`."""
        lengths = np.minimum(histories.lengths, self.architecture.window)[:, None]
        width = max(1, int(lengths.max()))
        is_click = np.arange(width, 0, -1) <= lengths
        vectors = table[histories.padded(width)]
        if "norm.weight" in self.weights:
            states = self._normed("norm", vectors)
        else:
            states = vectors * self.architecture.dim**0.5

        routed = slice(-min(width, self.reach), None)
        visible = is_click[:, None, routed]
        priors = self.priors[:, routed] * visible
        if "kinds" in self.weights:
            learned = self._kinds(histories, width)
            states += learned[..., :-2]
            priors *= np.exp(_transposed(learned[:, routed, -2:]))
        priors /= np.maximum(priors.sum(axis=2, keepdims=True), 1e-12)
        slow = priors[:, :1]

        active = lengths >= self.clicks_needed
        shares, is_kept = self._shares(_unit(vectors[:, routed]), slow, visible, active)
        topics = (shares * slow) @ states[:, routed] @ self.weights["topic_vote"]
        if self.architecture.encoder_layers:
            states = self._encoded(states, is_click)
        context = self._context(states[:, routed], priors[:, 1:], visible, profiles)

        mix = self.weights["mix"]
        interests = mix[0] * _unit(context) + mix[1] * _unit(topics)
        if self.architecture.similarity == "cosine":
            interests = _unit(interests)
        strengths = shares @ (mix[2:] @ priors)[..., None]
        mean_strength = strengths.sum(axis=1, keepdims=True) / strengths.shape[1]
        interests *= (1 + strengths - mean_strength) / self.architecture.temperature
        return np.where((active & is_kept)[..., None], interests, interests[:, :1])

    def _kinds(self, histories: Sequences, width: int) -> np.ndarray:
        """Return the weights of each click's kind of event."""
        learned = self.weights["kinds"]
        if histories.kinds is None:
            return np.broadcast_to(learned[0], (len(histories), width, learned.shape[1]))
        kinds = histories.padded(width, values=histories.kinds)
        return learned[kinds * (kinds < len(learned))]

    def _shares(
        self, units: np.ndarray, slow: np.ndarray, visible: np.ndarray, active: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each click's share in each merged topic, and which topics are left."""
        gram = units @ _transposed(units)
        logits = SHARPNESS * _seed_cosines(gram, slow, visible, self.architecture.interests)
        if self.architecture.adaptive_interests:
            logits[~active] = -np.inf
        gram *= SHARPNESS**2
        for _ in range(self.architecture.iterations - 1):
            coupling = _softmax(logits, axis=1) * slow
            products = coupling @ gram
            mass = np.maximum(coupling.sum(axis=2, keepdims=True), 1e-12)
            squared_length = np.maximum((coupling * products).sum(axis=2, keepdims=True), 0)
            logits += products * (np.sqrt(squared_length) / (squared_length + mass * mass))
        shares = _softmax(logits, axis=1) * visible
        merging = _same_topics((shares * slow) @ (units - self.weights["centre"]))
        return merging @ shares, merging.sum(axis=2) > 0

    def _context(
        self, states: np.ndarray, fast: np.ndarray, visible: np.ndarray, profiles: np.ndarray
    ) -> np.ndarray:
        """Return the `[users, 1, dim]` vector whose direction all interests share."""
        recent = self._linear("context_vote", fast @ states)
        if self.architecture.residual:
            recent += self.weights["newest_gate"] * states[:, -1:] * visible[..., -1:]
        hidden = self._linear("head.0", recent + profiles[:, None])
        context = self._linear("head.2", np.maximum(hidden, 0))
        return context + recent if self.architecture.residual else context

    def _encoded(self, states: np.ndarray, is_click: np.ndarray) -> np.ndarray:
        """Return the states of the routed clicks, as `CausalEncoder` does."""
        users, width, dim = states.shape
        distances = np.arange(width)[:, None] - np.arange(width)
        bias = self.weights["encoder.distance_bias"].T[:, np.maximum(distances, 0)]
        bias = np.where((distances >= 0) & is_click[:, None, None], bias, np.float32(-1e9))
        heads = bias.shape[1]
        layers = self.architecture.encoder_layers
        for number in range(layers):
            layer = f"encoder.layers.{number}"
            wanted = slice(-self.reach if number == layers - 1 else 0, None)
            normed = self._normed(f"{layer}.project.0", states)
            projected = self._linear(f"{layer}.project.1", normed)
            query, key, value = projected.reshape(users, width, 3, heads, -1).transpose(
                2, 0, 3, 1, 4
            )
            logits = (query[:, :, wanted] * (heads / dim) ** 0.5) @ _transposed(key)
            attended = _softmax(logits + bias[:, :, wanted], axis=3) @ value
            attended = attended.swapaxes(1, 2).reshape(users, -1, dim)
            states = states[:, wanted] + self._linear(f"{layer}.merge.0", attended)
            normed = self._normed(f"{layer}.feed_forward.0", states)
            hidden = self._linear(f"{layer}.feed_forward.1", normed)
            states += self._linear(f"{layer}.feed_forward.3", np.maximum(hidden, 0))
        return self._normed("encoder.norm", states)

    def _linear(self, name: str, values: np.ndarray) -> np.ndarray:
        """Apply the tower's linear layer of this name."""
        result = values @ self.weights[f"{name}.weight"].T
        bias = self.weights.get(f"{name}.bias")
        return result if bias is None else result + bias

    def _normed(self, name: str, values: np.ndarray) -> np.ndarray:
        """Apply the tower's layer norm of this name."""
        dim = values.shape[-1]
        centred = values - values.sum(axis=-1, keepdims=True) / dim
        centred /= np.sqrt(_squared_lengths(centred) / dim + NORM_EPSILON)
        return centred * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def _seed_cosines(
    gram: np.ndarray, weights: np.ndarray, visible: np.ndarray, count: int
) -> np.ndarray:
    """Return `topics.seed_cosines` as `[users, K, clicks]`, for one position of each user."""
    density = (np.sqrt(weights) * (weights @ np.square(np.maximum(gram, 0))))[:, 0]
    users = np.arange(len(gram))
    floor = visible[:, 0].astype(np.float32)
    cosines = np.empty((len(gram), count, gram.shape[1]), np.float32)
    covered = np.float32(0)
    for number in range(count):
        seeds = (floor + density * np.square(1 - covered)).argmax(axis=1)
        cosines[:, number] = to_seed = gram[users, seeds]
        covered = np.maximum(covered, to_seed)
    return cosines


def _same_topics(topics: np.ndarray) -> np.ndarray:
    """Return `topics.same_topics` as `[users, K, K]`."""
    users, count, _ = topics.shape
    units = _unit(topics)
    owners = (units @ _transposed(units) >= SAME_TOPIC).argmax(axis=2)
    rows = np.arange(users)[:, None]
    for _ in range((count - 1).bit_length()):
        owners = owners[rows, owners]
    return (owners[:, None] == np.arange(count)[:, None]).astype(np.float32)


def _softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=axis, keepdims=True))
    odds /= odds.sum(axis=axis, keepdims=True)
    return odds


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.maximum(_squared_lengths(vectors), MIN_LENGTH**2))


def _squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return (vectors[..., None, :] @ vectors[..., None])[..., 0]


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)
