"""A file that is saved against a base: it stores some of its blocks, and borrows the others from the base.

Blocks are matched by their size and checksums, never by name. So the base may be any file that has the same
bytes, and one that lacks them is found out from its header. What is borrowed is verified even under `mmap`,
since a base is another file, which may have changed. Only `verify=False` does without that.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from graphser._core.storage.header import Loan, Loans, damaged
from graphser.errors import FormatError
from graphser.graph import Block, Graph, Source
from graphser.graph.blocks import Buffer, Mapped, Target
from graphser.graph.limits import BORROWED_PER_BYTE


class Base(NamedTuple):
    """A base that has been opened."""

    graph: Graph
    location: str | None  # its absolute path or its URL, if it has one
    label: str  # what error messages call it


def choose_loans(graph: Graph, base: Graph) -> list[Loan]:
    """Find the blocks of a graph that a base has too, and make sure that the base's copies are undamaged."""
    lenders = _blocks_by_content(base)
    sizes = {block.nbytes for block in base.blocks}
    allowance = _allowance(base)
    loans = []
    for index, block in enumerate(graph.blocks):
        if block.nbytes not in sizes or not 0 < block.nbytes <= allowance:
            continue
        checksums = graph.source.checksums_of(index)
        if (block.nbytes, checksums) in lenders:
            loans.append(Loan(index, block, checksums))
            allowance -= block.nbytes
    base.source.verify(lenders[loan.block.nbytes, loan.checksums] for loan in loans)
    return loans


def bases_of(graph: Graph) -> list[Base]:
    """Open the base of a graph, the base of that, and so on."""
    if not isinstance(graph.source, BorrowingSource):
        return []
    return [graph.source.base, *bases_of(graph.source.base.graph)]


def loans_of(graph: Graph) -> Loans | None:
    """Return what the header of a graph's file says of its base, which is not opened for that."""
    return graph.source.loans if isinstance(graph.source, BorrowingSource) else None


def _blocks_by_content(graph: Graph) -> dict[tuple[int, bytes], int]:
    checksums_of = graph.source.checksums_of
    return {(block.nbytes, checksums_of(index)): index for index, block in enumerate(graph.blocks)}


def _allowance(base: Graph) -> int:
    """Return how many bytes may be borrowed. A block may be lent again and again, but not without end."""
    stored = 0
    for graph in [base, *(further.graph for further in bases_of(base))]:
        loans = loans_of(graph)
        stored += sum(block.nbytes for block in graph.blocks) - (loans.nbytes if loans else 0)
    return BORROWED_PER_BYTE * stored


def with_borrowed(own: list[Block], loans: Loans) -> list[Block]:
    """Return all the blocks of a graph, given those that its file stores."""
    borrowed = {loan.number: loan.block for loan in loans.blocks}
    stored = iter(own)
    return [borrowed.get(index) or next(stored) for index in range(len(own) + len(borrowed))]


class BorrowingSource(Source):
    """The blocks of a file and of its base. The base is opened when it is first needed."""

    def __init__(
        self, own: Source, count: int, loans: Loans, label: str, open_base: Callable[[], Base]
    ) -> None:
        """Take the source of the stored blocks, and the count of all, with the borrowed ones."""
        self.loans = loans
        self._own = own
        self._count = count
        self._label = label
        self._open_base = open_base
        self._verifies_base = True
        self._borrowed = {loan.number: loan for loan in loans.blocks}
        stored = (index for index in range(count) if index not in self._borrowed)
        self._own_indices = {index: own_index for own_index, index in enumerate(stored)}

    def with_base(self, open_base: Callable[[], Base]) -> "BorrowingSource":
        return BorrowingSource(self._own, self._count, self.loans, self._label, open_base)

    def verifying(self, verify: bool) -> Source:
        source = copy.copy(self)
        source._own = self._own.verifying(verify)
        source._verifies_base = verify
        return source

    @property
    def _lender(self) -> Source:
        """The source of the base's blocks."""
        return self.base.graph.source.verifying(self._verifies_base)

    @functools.cached_property
    def base(self) -> Base:
        try:
            return self._open_base()
        except FormatError as error:
            raise FormatError(
                f"{self._label} holds only what its base {self.loans.base_name!r} lacks. {error} "
                "Put the base beside the file, or pass base= to load or inspect."
            ) from error.__cause__

    @functools.cached_property
    def _base_indices(self) -> dict[int, int]:
        """For each borrowed block, the block of the base that has its bytes."""
        lenders = _blocks_by_content(self.base.graph)
        indices = {}
        for index, block, checksums in self.loans.blocks:
            if (block.nbytes, checksums) not in lenders:
                raise FormatError(
                    f"{self._label} was saved against another base: {self.base.label} has changed, and lacks "
                    f"the values of {block.key!r}. Put the original back, or pass base= to load or inspect."
                )
            indices[index] = lenders[block.nbytes, checksums]
        if self.loans.nbytes > _allowance(self.base.graph):
            raise damaged(self._label, "it takes far more from its base than that holds")
        return indices

    def require_blocks(self) -> None:
        if self._base_indices:
            self.base.graph.source.require_blocks()

    def checksums_of(self, index: int) -> bytes:
        if index in self._borrowed:
            return self._borrowed[index].checksums
        return self._own.checksums_of(self._own_indices[index])

    def chunks(self, index: int) -> Iterable[Buffer]:
        if index in self._borrowed:
            return self._lender.chunks(self._base_indices[index])
        return self._own.chunks(self._own_indices[index])

    def read(self, targets: Mapping[int, Target]) -> None:
        for batch in self._batches(targets):
            self._lender.read({lender: targets[index] for lender, index in batch.items()})
        own_indices = self._own_indices
        self._own.read({own_indices[index]: targets[index] for index in targets if index in own_indices})

    def map(self, indices: list[int]) -> dict[int, Mapped] | None:
        first, *later = self._batches(indices) or [{}]
        own = {self._own_indices[index]: index for index in indices if index in self._own_indices}
        mapped = {}
        for source, wanted in ((self._own, own), (self._lender, first)):
            places = source.map(list(wanted))
            if places is None:
                return None
            mapped.update({index: places[inner] for inner, index in wanted.items()})
        # Blocks with equal bytes are still separate tensors, so only one of them may lie in the mapping.
        repeated = [index for batch in later for index in batch.values()]
        copies = {index: bytearray(self._borrowed[index].block.nbytes) for index in repeated}
        self.read({index: memoryview(copy) for index, copy in copies.items()})
        return mapped | {index: Mapped(copy, 0) for index, copy in copies.items()}

    def _batches(self, indices: Iterable[int]) -> list[dict[int, int]]:
        """Split the borrowed ones of these blocks into batches `{block of the base: block}`.

        Several may borrow one block of the base, which a source delivers to only one target at a time.
        """
        borrowers = defaultdict(list)
        for index in indices:
            if index in self._borrowed:
                borrowers[self._base_indices[index]].append(index)
        batches: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for lender, group in borrowers.items():
            for turn, index in enumerate(group):
                batches[turn][lender] = index
        return list(batches.values())
