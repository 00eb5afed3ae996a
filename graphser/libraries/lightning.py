"""Lightning, as the package `lightning`."""

from lightning.fabric.wrappers import _FabricModule
from lightning.pytorch import LightningModule

from graphser.libraries._lightning import state_rules

state_rules(LightningModule, _FabricModule)
