"""ResNet-18 in plain torch with pretrained weights: save it, reload it in a new process, fine-tune its head.

It needs `pip install huggingface_hub`, and downloads `timm/resnet18.a1_in1k`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import graphser


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)), inplace=True)))
        h += x if self.downsample is None else self.downsample(x)
        return F.relu(h, inplace=True)


class ResNet18(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(F.relu(self.bn1(self.conv1(x)), inplace=True))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained() -> ResNet18:
    from huggingface_hub import hf_hub_download

    model = ResNet18()
    graphser.load_into(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return model.eval()


def reload(path: str) -> None:
    saved = graphser.load(path, trust=[ResNet18, Block], freeze=True, unlock=["model.fc"])
    model, images = saved["model"], saved["images"]
    print("Bit-equal outputs in a new process:", torch.equal(model(images), saved["logits"]))

    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(images), torch.tensor([0, 1])).backward()
        optimizer.step()
    print("Fine-tuning moved:", [k for k, v in model.state_dict().items() if not torch.equal(v, before[k])])


def main() -> None:
    model, images = pretrained(), torch.randn(2, 3, 224, 224)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.gser")
        graphser.save({"model": model, "images": images, "logits": model(images).detach()}, path)
        subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    reload(sys.argv[1]) if sys.argv[1:] else main()
