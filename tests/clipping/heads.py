"""The plain head and cross-entropy, and a small language model that can use either."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.clipping.support import integers, normal

VOCABULARY = 2100  # Three tiles, of which the last starts early.
ALL_OPTIONS = {"softcap": 3.0, "logit_scale": 0.7, "label_smoothing": 0.1}


def plain(hidden, weight, labels, bias=None, logit_scale=1, softcap=None, label_smoothing=0):
    """As a model would compute it, with its logits in the dtype of its weights."""
    logits = hidden @ weight.T
    logits = logits.astype(jnp.float32 if logits.dtype.itemsize == 2 else logits.dtype)
    if bias is not None:
        logits += jnp.broadcast_to(bias.astype(logits.dtype), logits.shape)
    logits *= logit_scale
    log_probs = jax.nn.log_softmax(softcap * jnp.tanh(logits / softcap) if softcap else logits)
    own = jnp.take_along_axis(log_probs, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    smoothed = label_smoothing * log_probs.mean(-1) if label_smoothing else 0
    return jnp.where(labels == -100, 0, -(1 - label_smoothing) * own - smoothed)


def labels(seed, *shape, vocabulary=VOCABULARY):
    """Some are ignored, and some lie at the ends of tiles or where two tiles overlap."""
    edges = np.int32([0, 767, 768, 1331, 1332, 1535, 1536, vocabulary - 1, -100, -100])
    found = integers(seed, vocabulary, *shape)
    chosen = edges[integers(seed + 1, len(edges), *shape)]
    return np.where(integers(seed + 2, 2, *shape), found, np.minimum(chosen, vocabulary - 1))


def model(kind, cross_entropy, dtype=None, **options):
    """A non-linear loss. Its head is frozen, a `Dense` kernel with a bias, or the tied table."""

    def loss(params, batch):
        params = jax.tree.map(lambda x: x.astype(dtype or x.dtype), params)
        table = params["table"]
        hidden = jnp.tanh(table[batch["tokens"]] @ params["w"])
        if kind == "frozen":
            head = {"weight": jnp.asarray(normal(9, *table.shape)).astype(table.dtype)}
        elif kind == "trained":
            head = {"weight": params["kernel"].T, "bias": params["bias"]}
        else:
            head = {"weight": table}
        losses = cross_entropy(hidden, labels=batch["labels"], **head, **options)
        return jnp.sqrt(1 + (losses * batch["weights"]).sum() ** 2)

    return loss


def inputs(kind, size, tokens, width):
    params = {"table": normal(0, VOCABULARY, width), "w": normal(1, width, width, scale=0.3)}
    if kind == "trained":
        params |= {"kernel": normal(2, width, VOCABULARY), "bias": normal(3, VOCABULARY)}
    batch = {"labels": labels(4, size, tokens), "weights": normal(5, size, tokens)}
    batch["labels"][:, 0] = 1400
    # Inputs repeat and equal labels, which gives a tied table its largest cross terms.
    return params, batch | {"tokens": np.roll(np.maximum(batch["labels"], 0), 1, 1)}
