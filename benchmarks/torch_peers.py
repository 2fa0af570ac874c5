"""The models of peers.py in PyTorch, under the same names. They take their inputs as Keras does, and give logits."""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, units: int = 32) -> None:
        super().__init__()
        self.first, self.second = (nn.LSTM(size, units, batch_first=True) for size in (16, units))
        self.middle, self.last = (nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(units)) for _ in range(2))
        self.top = nn.Sequential(nn.Linear(units, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.middle(self.first(x)[0].transpose(1, 2)).transpose(1, 2)
        return self.top(self.last(self.second(x)[0][:, -1]))


class Dilated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.top = nn.Conv1d(8, 64, 1), nn.Linear(64, 1)
        pairs = ([nn.Conv1d(64, 64, 3, padding=rate, dilation=rate) for _ in range(2)] for rate in (1, 2, 4, 8))
        self.blocks = nn.ModuleList(nn.Sequential(inner, nn.ReLU(), outer) for inner, outer in pairs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x.transpose(1, 2))
        for block in self.blocks:
            x = torch.relu(x + block(x))
        return self.top(x.mean(2))


class Stage(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(size, filters, 3, padding=1), nn.BatchNorm2d(filters))
            for size in (channels, filters)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.relu(self.first(x))
        return nn.functional.max_pool2d(torch.relu(x + self.second(x)), 2)


class Stages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(Stage(3, 16), Stage(16, 32), Stage(32, 64)).to(memory_format=torch.channels_last)
        self.top = nn.Linear(64, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.top(self.stages(x.permute(0, 3, 1, 2)).mean((2, 3)))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)))
        self.top = nn.Linear(64, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.top(self.layers(x).mean(1))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


lstm, dilated, stages, encoder = Recurrent, Dilated, Stages, Encoder
