"""Per-example gradients of a small Flax transformer, with padding and dropout."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxattn

VOCABULARY, WIDTH, PADDING = 100, 64, 0


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(len(tokens), WIDTH)(
            jnp.arange(len(tokens))
        )
        mask = nn.make_causal_mask(tokens)
        for _ in range(2):
            attention = nn.MultiHeadAttention(
                num_heads=4,
                dropout_rate=0.1,
                attention_fn=jaxattn.flax.attention_fn,  # This line fuses the attention.
            )
            x += attention(nn.LayerNorm()(x), mask=mask, deterministic=False)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(x)


def loss(params: optax.Params, tokens: jax.Array, key: jax.Array) -> jax.Array:
    """The loss of one example, without its padding."""
    logits = jnp.asarray(LanguageModel().apply(params, tokens[:-1], rngs={"dropout": key}))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])
    return losses.mean(where=tokens[1:] != PADDING)


def main() -> None:
    data_key, init_key, dropout_key = jax.random.split(jax.random.key(0), 3)
    lengths = jnp.array([33, 20, 7, 26])
    tokens = jax.random.randint(data_key, (len(lengths), 33), 1, VOCABULARY)
    tokens = jnp.where(jnp.arange(33) < lengths[:, None], tokens, PADDING)
    params = jax.jit(LanguageModel().init)(init_key, tokens[0, :-1])

    per_example_grads = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0, 0)))
    grads = per_example_grads(params, tokens, jax.random.split(dropout_key, len(tokens)))
    for length, norm in zip(lengths, jax.vmap(optax.tree.norm)(grads), strict=True):
        print(f"{length:3} tokens: gradient norm {norm:.4f}")


if __name__ == "__main__":
    main()
