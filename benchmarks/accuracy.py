"""A pretrained ResNet on photos that came through `jl.vision.eval`, and through torchvision's own preprocessing."""

from __future__ import annotations

import csv
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

import jax_loader as jl
from benchmarks.harness import NotRun
from benchmarks.work import listing

MODEL = "timm/resnet18.a1_in1k"


def _scorer(folder: Path) -> Callable[[np.ndarray], float]:
    """From the folder's photos, normalised and in order, to top-1 in percent."""
    import timm
    import torch

    table = folder.parent / "labels.csv"
    if not table.exists():
        raise NotRun("there is no labels.csv beside the photos, with each one's index among ImageNet's classes")
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    files, _ = listing(folder)
    index = {Path(row["path"]).name: int(row["imagenet_index"]) for row in rows}
    truth = np.array([index[Path(file).name] for file in files])
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True).eval()

    def score(images: np.ndarray) -> float:
        with torch.no_grad():
            parts = torch.from_numpy(images).permute(0, 3, 1, 2).split(32)
            return float(100 * np.mean(torch.cat([model(part).argmax(1) for part in parts]).numpy() == truth))

    return score


def _through_eval(source: jl.Source) -> np.ndarray:
    loader = source.compiled(len(source), transform=jl.vision.eval(224), prefetch=0)
    return np.array(loader.step(loader.init())[0]["image"])


def by_source(folder: Path, sources: Mapping[str, Callable[[], jl.Source]]) -> dict[str, float]:
    """Each source holds the folder's photos, in their order."""
    score = _scorer(folder)
    return {name: score(_through_eval(open_source())) for name, open_source in sources.items()}


def accuracies(folder: Path) -> tuple[float, float]:
    """Top-1 in percent: ours, then torchvision's."""
    from torchvision import transforms

    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalise
    theirs = [
        transforms.Compose(steps)(Image.open(file).convert("RGB")).permute(1, 2, 0) for file in listing(folder)[0]
    ]
    score = _scorer(folder)
    return score(_through_eval(jl.read_images(folder))), score(np.stack(theirs))
