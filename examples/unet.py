"""A small U-Net with a skip connection and a split, wired with no class, trained, saved and cut."""

import torch
import torch.nn.functional as F
from torch import nn

import graphser


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


def unet() -> graphser.Network:
    net = graphser.Network()
    skip = net.add("down", block(1, 8), net.input("image"))
    bottom = net.add("bottom", block(8, 16), net.add("pool", nn.MaxPool2d(2), skip))
    up = net.add("up", nn.ConvTranspose2d(16, 8, 2, stride=2), bottom)
    merged = net.add("merge", block(16, 8), net.add("joined", torch.cat, [skip, up], dim=1))
    mask, clean = net.split("heads", net.add("head", nn.Conv2d(8, 2, 1), merged), 2, dim=1)
    net.output(net.add("mask", torch.sigmoid, mask), clean)
    return net


def main() -> None:
    torch.manual_seed(0)
    shapes = F.interpolate((torch.rand(8, 1, 4, 4) > 0.5).float(), scale_factor=4)
    noisy = shapes + 0.3 * torch.randn_like(shapes)
    net = unet()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    for step in range(31):
        mask, clean = net(noisy)
        loss = F.binary_cross_entropy(mask, shapes) + F.mse_loss(clean, shapes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"Step {step}: loss {loss.item():.3f}")

    loaded = graphser.loads(graphser.dumps(net.eval()))
    print("Bit-equal after loading with no trust:", all(map(torch.equal, loaded(noisy), net(noisy))))
    print("Features at the bottom:", tuple(loaded.cut("bottom")(noisy).shape))


if __name__ == "__main__":
    main()
