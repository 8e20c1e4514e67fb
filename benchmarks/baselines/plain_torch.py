"""Baseline: the usual eager PyTorch training loop, with fused attention and fused Adam."""

import json

import torch
import torch.nn.functional as F
from torch import nn
from workloads import SIZES, VOCAB, Meter, Size, image_batches, parse_args, text_batches


def linear(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class DecoderLayer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        residual_std = 0.02 / (2 * size.layers) ** 0.5
        self.to_qkv = nn.Sequential(
            nn.LayerNorm(size.width, bias=False), linear(size.width, 3 * size.width, 0.02)
        )
        self.merge_heads = linear(size.width, size.width, residual_std)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size.width, bias=False),
            linear(size.width, 4 * size.width, 0.02),
            nn.GELU(),
            linear(4 * size.width, size.width, residual_std),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = [
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.to_qkv(x).chunk(3, -1)
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge_heads(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(VOCAB, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.context, size.width))
        self.stack = nn.Sequential(
            *(DecoderLayer(size) for _ in range(size.layers)), nn.LayerNorm(size.width, bias=False)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.stack(F.embedding(tokens, self.embedding) + self.positions)
        return F.linear(x, self.embedding)


def build_mlp() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    return model, torch.optim.Adam(model.parameters(), 1e-3, fused=True)


def build_gpt(size: Size) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = Gpt(size)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.99), fused=True)


def main() -> None:
    args = parse_args(can_compile=True)
    size = SIZES.get(args.workload)
    torch.manual_seed(args.seed)
    # XLA flushes denormals too; without this Adam's decaying moments can slow the run down.
    torch.set_flush_denormal(True)
    if args.workload == "mlp":
        (model, optimizer), batches = build_mlp(), image_batches(args.data, args.seed)
    else:
        (model, optimizer), batches = build_gpt(size), text_batches(args.data, args.seed, size)

    forward = torch.compile(model) if args.compile else model
    meter, losses = Meter(), []
    for step in range(1, args.steps + 1):
        inputs, labels = map(torch.from_numpy, next(batches))
        loss = F.cross_entropy(forward(inputs).flatten(0, -2), labels.long().flatten())
        optimizer.zero_grad()
        loss.backward()
        if size:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        losses.append(loss.item())
        if step == 1:
            meter.first_step_done()
        if step == args.untimed:
            meter.start()
    print(json.dumps(meter.report(args.steps - args.untimed, losses)))


if __name__ == "__main__":
    main()
