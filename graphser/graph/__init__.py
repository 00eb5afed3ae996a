"""The data of a saved model. Nothing here needs torch."""

from graphser.graph.blocks import CHUNK, Block, Source, TensorSpec, View
from graphser.graph.descriptors import Fingerprint, NodeDescriptor, SplitDescriptor
from graphser.graph.graph import Graph
from graphser.graph.terms import Name, NodePointer, ParamPointer, TensorRef, Term, ValueRef

__all__ = [
    "CHUNK",
    "Block",
    "Fingerprint",
    "Graph",
    "Name",
    "NodeDescriptor",
    "NodePointer",
    "ParamPointer",
    "Source",
    "SplitDescriptor",
    "TensorRef",
    "TensorSpec",
    "Term",
    "ValueRef",
    "View",
]
