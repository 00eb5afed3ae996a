"""Lightning, as the package `pytorch_lightning`."""

from lightning_fabric.wrappers import _FabricModule
from pytorch_lightning import LightningModule

from graphser.libraries._lightning import state_rules

state_rules(LightningModule, _FabricModule)
