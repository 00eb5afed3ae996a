"""skorch: a net is stored by its attributes, where its `__getstate__` would put its modules in a pickle."""

from skorch import NeuralNet

from graphser.rules import replace_pickling

replace_pickling(NeuralNet)
