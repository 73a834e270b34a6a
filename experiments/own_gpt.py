"""A GPT from the ops, with skips between layers: python experiments/own_gpt.py TEXT OUT STEPS"""

import sys
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import nlm_jax
from nlm_jax import layers, models, ops, tokenizers


class Layer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.RMSNorm(width, rngs=rngs) for _ in range(2)])
        self.qkv = layers.Dense(width, 3 * width, rngs=rngs)
        self.output = layers.Dense(width, width, rngs=rngs)
        self.up = layers.Dense(width, 4 * width, rngs=rngs)
        self.down = layers.Dense(4 * width, width, rngs=rngs)

    def __call__(self, x: jnp.ndarray, visible: jnp.ndarray) -> jnp.ndarray:
        queries, keys, values = jnp.split(self.qkv(self.norms[0](x)), 3, axis=-1)
        x += self.output(ops.multi_head_attention(queries, keys, values, visible, heads=4))
        return x + self.down(ops.gelu(self.up(self.norms[1](x))))


class GPT(nnx.Module):
    def __init__(self, vocab_size: int, rngs: nnx.Rngs, width: int = 128, depth: int = 4) -> None:
        self.tokens = nnx.Param(0.02 * rngs.normal((vocab_size, width)))
        self.positions = nnx.Param(0.02 * rngs.normal((64, width)))
        self.layers = nnx.List([Layer(width, rngs) for _ in range(depth)])
        self.skips = nnx.Param(jnp.ones(depth // 2))
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, ids: jnp.ndarray, segments: jnp.ndarray, key: object = None) -> jnp.ndarray:
        visible = ops.causal_mask(ids.shape[1]) & ops.segment_mask(segments, segments)
        x = self.tokens[ids] + self.positions[ops.segment_positions(segments)]
        early = []
        for layer in self.layers[: len(self.skips)]:
            early.append(x := layer(x, visible))
        for layer, skip in zip(self.layers[len(early) :], self.skips[...], strict=True):
            x = layer(x + skip * early.pop(), visible)  # As in a U-Net, the last is used first.
        return self.norm(x) @ self.tokens.T


text, out, steps = sys.argv[1:]
tokenizer = tokenizers.train_tokenizer("character", [Path(text).read_text("utf-8")], 1000)
batches = nlm_jax.batches("lm", text, tokenizer, settings={"data.max_length": 64})
gpt = GPT(tokenizer.vocab_size, nnx.Rngs(0))
settings = {"mesh.data": 2, "mesh.fsdp": 2, "optim.name": "muon", "optim.lr": 3e-3}
trained = nlm_jax.fit(gpt, models.next_token_loss, batches, steps=int(steps), settings=settings)
nlm_jax.Model.of(trained, tokenizer, task="lm").save(out)
model = nlm_jax.load(out, module=gpt)
print(model("ROMEO:", settings={"decode.temperature": 0.8, "decode.seed": 0})["text"])
