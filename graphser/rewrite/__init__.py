"""The options of a load that rewrite a model: `batchnorm="fold"` and `dense=True`.

*Folding* watches a model run, to learn which layer feeds each batch norm. Where nothing else depends on the
two, it puts the batch norm's scale and shift into that layer's weight and bias.

*Dense prediction* turns a classifier of patches into a model that gives the output for every patch of an
image in one pass. Each layer runs at stride 1, with its dilation multiplied by the strides before it.

Both change the loaded model in place, and compare its outputs on `example_inputs` with the earlier ones.

| file | job |
|---|---|
| `targets.py` | which models of a file are rewritten, on which inputs, and who else holds their layers |
| `fold.py` | folding, from start to end |
| `dense.py` | dense prediction: the walk through a Sequential or a Network, and the check |
| `dense_layers.py` | the dense form of each kind of layer and function |

`_changes.py` imports these only when their option is given, since an ordinary load needs none of them.
"""
