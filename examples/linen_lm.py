"""A plain Linen network as a language model.

trainer train examples/linen_lm.py:experiment --workdir runs/own_lm
trainer generate runs/own_lm --prompt "def "
"""

import flax.linen as nn

import trainer
from trainer import models


class Network(nn.Module):
    vocab_size: int  # The data supplies it.
    max_len: int
    dim: int = 64
    depth: int = 2
    dropout: float = 0.1

    # `segment_ids` and `positions` tell packed documents apart. Both are optional for one text.
    @nn.compact
    def __call__(self, tokens, segment_ids, positions, train: bool):
        drop = nn.Dropout(self.dropout, deterministic=not train)
        same = nn.make_attention_mask(segment_ids, segment_ids, lambda a, b: a == b)
        mask = nn.combine_masks(nn.make_causal_mask(tokens), same)
        x = nn.Embed(self.vocab_size, self.dim)(tokens) + nn.Embed(self.max_len, self.dim)(
            positions
        )
        for _ in range(self.depth):
            x += drop(nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask))
            hidden = nn.gelu(nn.Dense(4 * self.dim)(nn.LayerNorm()(x)))
            x += drop(nn.Dense(self.dim)(hidden))
        return nn.Dense(self.vocab_size)(nn.LayerNorm()(x))


def experiment():
    p = trainer.load_config("tiny_lm", "learner.optimizer.learning_rate=3e-3")
    network = trainer.Params(Network, max_len=trainer.Ref("data.seq_len"))
    p.model = models.LanguageModel.Params().Set(network=network)
    return p
