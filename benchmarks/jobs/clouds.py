"""``SamplesLoss`` on clusters, images and features. Ours must converge, and GeomLoss's need not."""

from collections.abc import Iterator
from typing import Any

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor

import otbatch

from ..cliffs import Comparison, Step
from ..contenders import installed
from ..workloads import blobs

_POINTS, _SIDE = 20_000, 64
_RED, _GREEN = (1.0, 0.0, 0.0), (0.0, 0.8, 0.3)


def _with_places(colours: Tensor) -> Tensor:
    """The pixels (side, side, 3) as points of colour and position."""
    places = torch.cartesian_prod(*[torch.linspace(0, 1, _SIDE)] * 2)
    return torch.cat([colours.flatten(0, 1), places], -1)


def _rendered(*discs: tuple[float, float, float, tuple[float, ...]]) -> Tensor:
    """Discs with soft edges on black, each from its centre, radius and colour."""
    image, places = torch.zeros(_SIDE, _SIDE, 3), torch.linspace(0, 1, _SIDE)
    for row, column, radius, colour in discs:
        distances = torch.hypot(places[:, None] - row, places - column)
        opacity = (2 * _SIDE * (radius - distances)).sigmoid()
        image = image.lerp(torch.tensor(colour), opacity[..., None])
    return _with_places(image)


def _photos() -> list[Tensor]:
    photos = (torch.tensor(own / 255).float().movedim(-1, 0) for own in load_sample_images().images)
    small = (torch.nn.functional.adaptive_avg_pool2d(own, _SIDE) for own in photos)
    return [_with_places(own.movedim(0, -1)) for own in small]


def _images() -> Iterator[tuple[str, Any]]:
    target = _rendered((0.3, 0.3, 0.15, _RED), (0.7, 0.6, 0.2, _GREEN))
    yield "discs far off", (_rendered((0.6, 0.25, 0.18, _RED), (0.35, 0.7, 0.16, _GREEN)), target)
    yield (
        "discs nearly in place",
        (_rendered((0.31, 0.3, 0.15, _RED), (0.7, 0.61, 0.205, _GREEN)), target),
    )
    yield "two photos", _photos()


def _step(loss: Any, clouds: Any, device: torch.device) -> Step:
    x, y = (own.to(device) for own in clouds)
    return lambda: torch.autograd.grad(loss(x.requires_grad_(), y), x)


def comparisons(device: torch.device) -> Iterator[Comparison]:
    def own_step(clouds: Any, **options: Any) -> Step:
        return _step(otbatch.SamplesLoss(check="raise", **options), clouds, device)

    uniform = own_step(torch.rand(2, _POINTS, 2), blur=0.01)
    for name, is_shared in (("the same", True), ("other", False)):
        label = f"8 blobs and 8 at {name} places over uniform points, 20,000 in the plane"
        yield Comparison(label, own_step(blobs(_POINTS, 2, is_shared), blur=0.01), uniform, 10)
    if not installed("geomloss"):
        return

    from geomloss import SamplesLoss

    if installed("pykeops"):
        clouds = torch.rand(2, _POINTS, 3)
        peer = _step(SamplesLoss(backend="multiscale"), clouds, device)
        yield Comparison("20,000 uniform points in 3-D over GeomLoss", own_step(clouds), peer, 1)
    for name, clouds in _images():
        steps = own_step(clouds, blur=0.01), _step(SamplesLoss(blur=0.01), clouds, device)
        yield Comparison(f"64 x 64 pixels in 5-D over GeomLoss, {name}", *steps, 1)
    clouds = torch.randn(2, 256, 2048).relu()
    steps = own_step(clouds), _step(SamplesLoss(), clouds, device)
    yield Comparison("256 features in 2048 dimensions over GeomLoss", *steps, 0.5)
