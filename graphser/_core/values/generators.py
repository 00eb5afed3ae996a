"""NumPy's random generators. They need no trusted name: an empty bit generator would crash when filled."""

from typing import Any

from numpy import random

from graphser._core.values.codecs import decodes, encodes
from graphser._core.values.decoder import Decoder
from graphser._core.values.encoder import Encoder
from graphser.graph import Term
from graphser.graph.entries import Entry

_BITS = {c.__name__: c for c in (random.MT19937, random.PCG64, random.PCG64DXSM, random.Philox, random.SFC64)}


@encodes(random.SeedSequence)
def encode_seeds(encoder: Encoder, seeds: random.SeedSequence) -> Entry:
    return "seeds", *encoder.pairs(seeds.state.items())


@decodes("seeds")
def decode_seeds(decoder: Decoder, *state: Term) -> random.SeedSequence:
    return random.SeedSequence(**dict(decoder.pairs(state)))


@encodes(*_BITS.values())
def encode_bits(encoder: Encoder, bits: random.BitGenerator) -> Entry:
    return "bits", type(bits).__name__, *encoder.each([bits.seed_seq, bits.state])


@decodes("bits")
def decode_bits(decoder: Decoder, kind: str, seeds: Term, state: Term) -> Any:
    bits = _BITS[kind](decoder.decode(seeds) or 0)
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
