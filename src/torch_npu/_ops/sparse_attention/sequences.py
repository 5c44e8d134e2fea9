"""Where each sequence's queries and keys lie, and which keys each query has selected. Keys have a single head."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu._card.per_chip import PerChip
from torch_npu._ops.attention.layouts import length_of, pieces_of, spans_ending_at
from torch_npu._ops.attention.paging import Pages, blocks_of_each, check_table, limit_contiguous
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    not_emulated,
    note,
    require,
    require_choice,
    require_integers,
    require_rank,
    required,
)

NO_WINDOW = 2**63 - 1
NARROW_WINDOW = "pre_tokens or next_tokens that hide a key"
CHUNK_ELEMENTS = 1 << 21
NEEDS_VALUES = "lengths that fit, and block ids in range"
_TAKES_GAPS_BETWEEN_BLOCKS = PerChip(False, A5=True)

Lengths = Tensor | list[int] | None


class Sequence(NamedTuple):
    """Rows count the query's tokens and slots the key's, as if batches or blocks were laid end to end."""

    rows: slice
    slots: Tensor
    causal: bool

    def chunks(self, elements_per_row: int) -> Iterator[tuple[slice, Tensor]]:
        """A few rows at a time, with the number of leading keys that each may see."""
        step, keys = max(1, CHUNK_ELEMENTS // max(1, elements_per_row)), len(self.slots)
        for rows in pieces_of(self.rows, step) if keys else ():
            later_rows = self.rows.stop - 1 - torch.arange(rows.start, rows.stop, device="cpu")
            yield rows, (keys - later_rows * self.causal).clamp_(min=0)[:, None]


class Selection(NamedTuple):
    rows: slice
    slots: Tensor  # [rows, keys]; one that is hidden still names a token of the sequence
    hidden: Tensor


class Layout(NamedTuple):
    """One call's description of its sequences. `names` are the op's own for the first four fields."""

    of_query: str
    of_key: str
    query_lengths: Lengths
    key_lengths: Lengths
    names: tuple[str, str, str, str]
    sparse_mode: int
    block_table: Tensor | None = None

    @property
    def paged(self) -> bool:
        return self.of_key == "PA_BSND"

    def check_ranks(self, query: Tensor, key: Tensor) -> None:
        require_choice(self.names[0], self.of_query, ("BSND", "TND"))
        require_choice(self.names[1], self.of_key, (self.of_query, "PA_BSND"))
        for name, tensor, layout in (("query", query, self.of_query), ("key", key, self.of_key)):
            require_rank(name, tensor, len(layout.removeprefix("PA_")))
            require(tensor.numel(), name, "not be empty", tensor.shape)

    def check(self, query: Tensor, key: Tensor) -> None:
        self.check_ranks(query, key)
        require(key.shape[-2] == 1, "key", "have one head", key.shape)
        require_choice("sparse_mode", self.sparse_mode, (0, 3))
        batch = _count(self.names[2], self.query_lengths, query, self.of_query)
        held = _count(self.names[3], self.key_lengths, key, self.of_key)
        if self.paged:
            check_table(required("block_table", self.block_table, "in layout PA_BSND"), batch, 0, Pages(key, 1, 1))
            fits = key.shape[1] % 16 == 0 and key.shape[1] <= 1024
            limit(fits, "key", "have a block size that is a multiple of 16, up to 1024", key.shape[1])
            require(held == batch, self.names[3], f"be {batch} lengths", held)
        else:
            limit(self.block_table is None, "block_table", f"be None in layout {self.of_key}", "a tensor")
            require(held == batch, "key", f"hold the query's {batch} sequences", held)

    def limit_strides(self, **caches: Tensor | None) -> None:
        for name, cache in caches.items():
            limit_contiguous(name, cache, self.paged and _TAKES_GAPS_BETWEEN_BLOCKS.here)

    def spans(self, query: Tensor, key: Tensor) -> list[tuple[slice, slice]]:
        """Of each sequence's queries and keys, which are not paged."""
        rows, columns = _spans(self.names[2], self.query_lengths, query), _spans(self.names[3], self.key_lengths, key)
        return list(zip(rows, columns, strict=True))

    def sequences(self, query: Tensor, key: Tensor) -> list[Sequence]:
        if self.paged:
            pairs = list(zip(_spans(self.names[2], self.query_lengths, query), self._paged_slots(key), strict=True))
        else:
            pairs = [(rows, torch.arange(keys.start, keys.stop, device="cpu")) for rows, keys in self.spans(query, key)]
        return [Sequence(*pair, causal=self.sparse_mode == 3) for pair in pairs]

    def _paged_slots(self, key: Tensor) -> list[Tensor]:
        assert self.block_table is not None
        lengths, pages, size = _numbers(self.key_lengths), Pages(key, 1, 1), key.shape[1]
        require(min(lengths) >= 0, self.names[3], "have no negative entry", lengths)
        check_table(self.block_table, len(lengths), max(lengths), pages)
        within, each = torch.arange(size, device="cpu"), blocks_of_each(self.block_table, lengths, pages)
        return [(blocks[:, None] * size + within).flatten()[:n] for blocks, n in zip(each, lengths, strict=True)]

    def refuse_narrow_window(self, query: Tensor, key: Tensor, pre_tokens: int | None, next_tokens: int | None) -> None:
        """The training ops take any window, but upstream does not say where it lies or whether the card applies it."""
        for rows, keys in self.spans(query, key):
            reach = max(length_of(rows), length_of(keys)) - 1
            for given, needed in ((pre_tokens, reach), (next_tokens, 0 if self.sparse_mode == 3 else reach)):
                if given is not None and given < needed:
                    not_emulated(NARROW_WINDOW)


def require_not_empty(argument: str, tensor: Tensor) -> None:
    require(tensor.numel(), argument, "not be empty", tensor.shape, None, upstream=f"Tensor {argument} is empty.")


def check_indices(indices: Tensor) -> None:
    limit_dtype("sparse_indices", indices, [torch.int32])
    require_integers("sparse_indices", indices)


def limit_window(pre_tokens: int, next_tokens: int) -> None:
    limit(pre_tokens == NO_WINDOW, "pre_tokens", "keep its default", pre_tokens)
    limit(next_tokens == NO_WINDOW, "next_tokens", "keep its default", next_tokens)


def by_token(tensor: Tensor) -> Tensor:
    """[tokens, heads, width]."""
    return tensor.flatten(0, -3)


def take(keys: Tensor, slots: Tensor) -> Tensor:
    """[*slots.shape, width], without copying a cache whose blocks lie apart."""
    if keys.dim() == 4 and keys.stride(0) != keys.shape[1] * keys.stride(1):
        return keys[slots // keys.shape[1], slots % keys.shape[1], 0]
    return by_token(keys)[:, 0].index_select(0, slots.flatten()).unflatten(0, slots.shape)


def selections(sequences: list[Sequence], indices: Tensor, block_size: int, width: int) -> Iterator[Selection]:
    """`indices` is [tokens, count], in blocks. `width` is how many numbers the caller holds for each selected key."""
    for sequence in sequences:
        listed = (indices[sequence.rows] >= 0).any(0).nonzero()
        count = int(listed[-1]) + 1 if len(listed) else 0
        within = torch.arange(min(block_size, len(sequence.slots)), device="cpu")
        for rows, visible in sequence.chunks(count * len(within) * width):
            blocks = indices[rows, :count].long()
            ended = (blocks < 0).cummax(1).values
            if (ended & (blocks >= 0)).any():
                note("sparse_indices has entries after a -1, which ends a row. They are left out.")
            if (~ended & (blocks * block_size >= len(sequence.slots))).any():
                note("sparse_indices has entries past the end of their sequence. They are left out.")
            places = (blocks[..., None] * block_size + within).flatten(1)
            hidden = ended.repeat_interleave(len(within), 1) | (places >= visible)
            if len(used := (~hidden).any(0).nonzero()):
                stop = int(used[-1]) + 1
                yield Selection(rows, sequence.slots[places.masked_fill_(hidden, 0)[:, :stop]], hidden[:, :stop])


def _count(name: str, lengths: Lengths, tensor: Tensor, layout: str) -> int:
    """How many sequences there are."""
    if isinstance(lengths, Tensor):
        limit_dtype(name, lengths, [torch.int32])
        require_rank(name, lengths, 1)
    count = 0 if lengths is None else len(lengths)
    if layout != "BSND":
        require(count, name, f"be given in layout {layout}", None)
        return count
    require(lengths is None or count == len(tensor), name, f"be {len(tensor)} lengths", count)
    return len(tensor)


def _numbers(lengths: Lengths) -> list[int]:
    return lengths.long().tolist() if isinstance(lengths, Tensor) else lengths or []


def _spans(name: str, lengths: Lengths, tensor: Tensor) -> list[slice]:
    if tensor.dim() == 3:
        return spans_ending_at(name, _numbers(lengths), len(tensor))
    batch, most = tensor.shape[:2]
    numbers = _numbers(lengths) or [most] * batch
    spans = [slice(index * most, index * most + length) for index, length in enumerate(numbers)]
    fits = all(0 <= length_of(span) <= most for span in spans)
    require(fits, name, f"be {batch} lengths from 0 to {most}", numbers)
    return spans
