"""wb.example: one model of each kind, with batches for it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.core.batches import Batch
from workbench.core.errors import ModelError
from workbench.loading.hub import DEFAULT_MODEL, load_model, load_sample_photos, sample_batches

HUB_EXAMPLES = {
    "text encoder": DEFAULT_MODEL,
    "language model": "distilbert/distilgpt2",
    "image classifier": "microsoft/resnet-50",
}
EXAMPLES = (*HUB_EXAMPLES, "recommender", "mul/cat network")
USER_COUNT, ITEM_COUNT, EMBEDDING_DIM = 1000, 20_000, 64


class Recommender(nn.Module):
    """Pools a user's item history with attention. Float mul and sum dominate its run time."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = (
            nn.Embedding(USER_COUNT, EMBEDDING_DIM),
            nn.Embedding(ITEM_COUNT, EMBEDDING_DIM),
        )
        self.score = nn.Sequential(
            nn.Linear(2 * EMBEDDING_DIM, EMBEDDING_DIM), nn.ReLU(), nn.Linear(EMBEDDING_DIM, 10)
        )

    def forward(self, user: Tensor, history: Tensor) -> Tensor:
        user_embedding, item_embeddings = self.users(user), self.items(history)
        similarities = (item_embeddings * user_embedding[:, None]).sum(2, keepdim=True)
        weights = (similarities / EMBEDDING_DIM**0.5).softmax(1)
        return self.score(torch.cat([(item_embeddings * weights).sum(1), user_embedding], 1))


class GatedNetwork(nn.Module):
    """Coarse features gate fine ones, through upsampling, mul and cat."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse, self.merge = (
            nn.Sequential(
                nn.Conv2d(in_channels, 32, 3, stride, 1), nn.BatchNorm2d(32), nn.LeakyReLU(0.1)
            )
            for in_channels, stride in ((3, 1), (32, 2), (64, 1))
        )
        self.out = nn.Conv2d(32, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine(image)
        coarse = functional.interpolate(self.coarse(fine), scale_factor=2.0)
        return self.out(self.merge(torch.cat([fine * coarse, coarse], 1)))


def example(name: str) -> tuple[nn.Module, list[Batch]]:
    """Return an example model with batches for it.

    Args:
        name: "text encoder", "language model" or "image classifier", which are downloaded from
            the hub; or "recommender" or "mul/cat network", which are untrained, and so
            demonstrate speed but not accuracy.

    Returns:
        The float model in eval mode, and a list of batches.
    """
    if name not in EXAMPLES:
        raise ModelError(f"Unknown example {name!r}. There are: {', '.join(EXAMPLES)}.")
    if name in HUB_EXAMPLES:
        return (model := load_model(HUB_EXAMPLES[name])), sample_batches(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if name == "recommender":
            batches = [
                (torch.randint(USER_COUNT, (256,)), torch.randint(ITEM_COUNT, (256, 100)))
                for _ in range(8)
            ]
            return Recommender().eval(), batches
        pixel_buffers = (
            bytearray(photo.resize((224, 224)).tobytes()) for photo in load_sample_photos()
        )
        images = (
            torch.frombuffer(buffer, dtype=torch.uint8).view(1, 224, 224, 3)
            for buffer in pixel_buffers
        )
        return GatedNetwork().eval(), [
            image.permute(0, 3, 1, 2).contiguous() / 128 - 1 for image in images
        ]
