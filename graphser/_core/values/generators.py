"""NumPy's random generators.

They have codecs in place of names in the trust table. With a trusted name a file could make an empty bit
generator, which crashes the interpreter when it is given a state.
"""

from typing import Any

from numpy import random

from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.graph import Term
from graphser.graph.entries import Entry

_BIT_GENERATORS = {
    cls.__name__: cls for cls in (random.MT19937, random.PCG64, random.PCG64DXSM, random.Philox, random.SFC64)
}


@encodes(random.SeedSequence)
def encode_seeds(encoder: Encoder, seeds: random.SeedSequence) -> Entry:
    return "seeds", *encoder.pairs(seeds.state.items())


@decodes("seeds")
def decode_seeds(decoder: Decoder, *state: Term) -> random.SeedSequence:
    return random.SeedSequence(**dict(decoder.pairs(state)))


@encodes(*_BIT_GENERATORS.values())
def encode_bits(encoder: Encoder, bits: random.BitGenerator) -> Entry:
    return "bits", type(bits).__name__, *encoder.each([bits.seed_seq, bits.state])


@decodes("bits")
def decode_bits(decoder: Decoder, class_name: str, seeds: Term, state: Term) -> Any:
    bits = _BIT_GENERATORS[class_name](decoder.decode(seeds) or 0)  # one seeded the legacy way has no seeds
    bits.state = decoder.decode(state)
    return bits


@encodes(random.Generator)
def encode_rng(encoder: Encoder, rng: random.Generator) -> Entry:
    return "rng", encoder.encode(rng.bit_generator)


@decodes("rng")
def decode_rng(decoder: Decoder, bits: Term) -> random.Generator:
    return random.Generator(decoder.decode(bits))


@encodes(random.RandomState)
def encode_random_state(encoder: Encoder, rng: random.RandomState) -> Entry:
    return "random_state", *encoder.each([rng._bit_generator, rng.get_state(legacy=False)])


@decodes("random_state")
def decode_random_state(decoder: Decoder, bits: Term, state: Term) -> random.RandomState:
    rng = random.RandomState(decoder.decode(bits))
    rng.set_state(decoder.decode(state))
    return rng
