"""A pretrained ResNet on photos that came through `jl.vision.eval`, and through torchvision's own preprocessing."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np
from PIL import Image

import jax_loader as jl
from benchmarks.harness import NotRun
from benchmarks.work import listing

MODEL = "timm/resnet18.a1_in1k"


def accuracies(folder: Path) -> tuple[float, float]:
    """Top-1 in percent: ours, then torchvision's."""
    import timm
    import torch
    from torchvision import transforms

    table = folder.parent / "labels.csv"
    if not table.exists():
        raise NotRun("there is no labels.csv beside the photos, with each one's index among ImageNet's classes")
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    files, _ = listing(folder)
    index = {Path(row["path"]).name: int(row["imagenet_index"]) for row in rows}
    truth = np.array([index[Path(file).name] for file in files])
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True).eval()

    def score(images: torch.Tensor) -> float:
        with torch.no_grad():
            guesses = torch.cat([model(part).argmax(1) for part in images.split(32)])
        return float(100 * np.mean(guesses.numpy() == truth))

    loader = jl.read_images(folder).compiled(len(files), transform=jl.vision.eval(224))
    ours = torch.from_numpy(np.array(loader.step(loader.init())[0]["image"])).permute(0, 3, 1, 2)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    standard = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    )
    return score(ours), score(torch.stack([standard(Image.open(file).convert("RGB")) for file in files]))
