"""A small model with one of every kind of layer."""

import torch
from torch import nn


class AllLayersModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(20, 16), nn.EmbeddingBag(20, 16)
        self.same_words = nn.Embedding(20, 16)
        self.same_words.weight = self.words.weight
        self.image = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 3, groups=8),
            nn.ConvTranspose2d(8, 16, 2, stride=2),
        )
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.mix, self.norm, self.out = nn.Conv1d(16, 16, 3), nn.LayerNorm(16), nn.Linear(16, 5)
        self.register_buffer("offset", torch.randn(16), persistent=False)

    def forward(self, ids, image):
        x = self.words(ids) + self.same_words(ids.flip(1)) + self.bags(ids)[:, None] + self.offset
        x = self.norm(x + self.image(image).mean((2, 3))[:, None])
        x = self.lstm(x + self.attention(x, x, x)[0])[0]
        return self.out(self.mix(x.transpose(1, 2)).transpose(1, 2))


def create_batch(batch_size=4, dtype=torch.float32):
    return torch.randint(20, (batch_size, 6)), torch.randn(batch_size, 3, 6, 6, dtype=dtype)
