"""The codecs: live values to terms and back. Each family has a module, with both directions side by side.

An atom or a tuple is stored in place. Most other values become an *entry* of `Graph.values`, a tuple of a
kind and terms, and whatever holds the value stores a `ValueRef` to that. `Encoder` and `Decoder` keep track
of identity, cycles and paths, so that a codec only says what one entry consists of.

Most types need no codec, since `objects.py` stores any object by its `__reduce__` or its attributes.

| the type | needs |
|---|---|
| saves, but takes `trust=`, and is harmless whatever it is given | a line in `trust/table/` |
| is a library's, and its `__reduce__` is missing or wrong | a rule: see `graphser/rules.py` |
| is Python's, NumPy's or torch's, and cannot be rebuilt safely by a name | a codec here |

To add a codec, write its two functions in the module of its family:

    @encodes(complex)
    def encode_complex(encoder: Encoder, value: complex) -> Entry:
        return "complex", value.real, value.imag

    @decodes("complex")
    def decode_complex(decoder: Decoder, real: float, imag: float) -> complex:
        return complex(real, imag)

- A field that may be more than an atom goes through `encoder.encode`, and back through `decoder.decode`.
- A value that can hold itself is made empty, given to `decoder.remember`, and only then filled.
- The encoder raises `Unstorable` for what would not come back exactly.
- The decoder runs without any grant of trust, on fields that a stranger may have written. It must be
  harmless for all of them, and takes classes and functions only from `decoder.names`.

A new kind also needs:

- a new file in tests/compat/fixtures that holds it (old files never change)
- its name in the table of kinds in docs/reference/file-format.md
- if it has a new module, that module's name among the families in `codecs.py`

Once released, a kind's fields are part of the format. To change them, add another kind.
"""
