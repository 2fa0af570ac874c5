"""PyTorch's contender in `make gpu-check`, with its data on the GPU: python gpu_torch.py CASE FILE

It runs eagerly, and then with its whole step as one CUDA graph.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import torch_peers
from gpu_cases import CASES, TIMED_SECONDS, Case, report, wait_for_turn


class Mean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


class ChannelsFirst(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 3, 1, 2)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))


def embedding() -> nn.Module:
    return nn.Sequential(nn.Embedding(10**6, 32), Mean(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))


def cnn() -> nn.Module:
    stack: list[nn.Module] = [ChannelsFirst()]
    for channels, filters in ((3, 64), (64, 128), (128, 256)):
        for size in (channels, filters):
            stack += [nn.Conv2d(size, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()]
        stack.append(nn.MaxPool2d(2))
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def transformer() -> nn.Module:
    encoders = (nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(nn.Embedding(30_000, 512), *encoders, Mean(), nn.Linear(512, 1))


def resnet() -> nn.Module:
    import torchvision

    return nn.Sequential(ChannelsFirst(), torchvision.models.resnet50())


def glance() -> nn.Module:
    return nn.Sequential(Mean(), Mean(), nn.Linear(3, 1000))


MODELS = {"lstm": torch_peers.Recurrent, "lstm_256": lambda: torch_peers.Recurrent(256)} | {
    build.__name__: build for build in (mlp, embedding, cnn, transformer, resnet, glance)
}


def main(case: Case, path: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # As TensorFlow does by default.
    with np.load(path) as archive:
        x, y = (torch.from_numpy(archive[key]).cuda() for key in ("X", "y"))
    model = MODELS[case.model]().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=True)
    rows = torch.arange(case.batch_size, device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=case.bfloat16):
            logits = model(x[rows]).float()
        optimizer.zero_grad()
        if case.classes == 2:
            nn.functional.binary_cross_entropy_with_logits(logits[:, 0], y[rows].float()).backward()
        else:
            nn.functional.cross_entropy(logits, y[rows]).backward()
        optimizer.step()

    def timed(name: str, run: Callable[[], None]) -> None:
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < TIMED_SECONDS / 2:
            for some in torch.randint(len(x), (20, case.batch_size), device="cuda"):
                rows.copy_(some)
                run()
            torch.cuda.synchronize()
            steps += 20
        report(name, steps * case.batch_size / (time.perf_counter() - began))

    with torch.cuda.stream(torch.cuda.Stream()):  # Capturing needs the first steps on another stream.
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    wait_for_turn()
    step()
    timed("pytorch", step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    timed("cuda_graph", graph.replay)


if __name__ == "__main__":
    main(CASES[sys.argv[1]], sys.argv[2])
