# The mid-size decoder of the benchmark.
base: tiny_lm
batch_size: 4
model: {dim: 384, num_layers: 6, num_heads: 6}
data.seq_len: 256
