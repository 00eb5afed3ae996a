"""Small transformers, written with the idioms of their kind. pytest leaves the asserts here as they are."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS = 8, 2


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH), nn.Dropout(0.1))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, None, 1e-5)


class CausalAttention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.dropout = fused, 0.3
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.ones(1, 1, 6, 6).tril())

    def forward(self, x):
        batch, time, width = x.size()
        q, k, v = self.qkv(x).split(WIDTH, dim=2)
        q, k, v = (each.view(batch, time, HEADS, width // HEADS).transpose(1, 2) for each in (q, k, v))
        if self.fused:
            dropout = self.dropout if self.training else 0
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=dropout, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(self.mask[:, :, :time, :time] == 0, float("-inf"))
            y = F.dropout(F.softmax(scores, dim=-1), self.dropout, self.training) @ v
        return self.projection(y.transpose(1, 2).contiguous().view(batch, time, width))


class DropPath(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        shape = (x.shape[0],) + (1,) * (x.ndim - 1)
        return x * x.new_empty(shape).bernoulli_(0.5).div_(0.5)


class Block(nn.Module):
    def __init__(self, attention, on_branch):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), attention, Norm(), feed_forward()
        self.on_branch = on_branch

    def forward(self, x):
        x = x + self.on_branch(self.attention(self.norm1(x)))
        return x + self.on_branch(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    """In the style of nanoGPT, for up to 6 tokens of 11."""

    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Block(CausalAttention(fused), nn.Identity()) for fused in (True, False))
        self.body = nn.ModuleDict(
            {"tokens": nn.Embedding(11, WIDTH), "places": nn.Embedding(6, WIDTH), "blocks": blocks}
        )
        self.head = nn.Linear(WIDTH, 11, bias=False)
        self.body.tokens.weight = self.head.weight

    def forward(self, ids, targets=None):
        _, time = ids.size()
        assert time <= 6, f"{time} tokens are too many"
        x = self.body.tokens(ids) + self.body.places(
            torch.arange(0, time, dtype=torch.long, device=ids.device)
        )
        for block in self.body.blocks:
            x = block(x)
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop = nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p if self.training else 0.0)
        return x.transpose(1, 2).reshape(batch, tokens, width)


class ViT(nn.Module):
    """A vision transformer with stochastic depth, for images of 8 by 8."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.token = nn.Parameter(torch.rand(1, 1, WIDTH))
        self.places = nn.Parameter(torch.rand(1, 5, WIDTH))
        self.blocks = nn.Sequential(*[Block(Attention(), DropPath()) for _ in range(2)])
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, images):
        _, _, height, width = images.shape
        assert height == 8 and width == 8
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1) + self.places
        return self.head(self.blocks(x)[:, 0])


class AssertsAbsence(nn.Module):
    def forward(self, x):
        assert not x.isnan().any()
        return x
