"""A graph and its raw bytes, to and from a file. Nothing here needs torch.

From the outside in:

- `locations` opens a path, URL or stream to read, with `addresses` and `remote` to help. `targets` opens one
  to write, with `atomic` and `save_order`.
- `writer` and `reader` move the blocks and their checksums. `foreign` explains a file of another format.
- `positional` reads a file by position, on several threads. `remote_file` does so for a URL: as a `web_file`
  with the rules of `web`, or as a `driver_file`. `pacing` retries their requests.
- `bases` lets a file borrow blocks from another.
- `header` is the safetensors header, which carries the packed graph.
- `wire` packs and unpacks the graph, and `validation` checks what was unpacked.
"""
