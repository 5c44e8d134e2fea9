"""Moving a batch's inputs on by one decoding step."""

import torch
from torch import Tensor

from torch_npu._card import runtime
from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_shape
from torch_npu._ops.moe.router import require_within
from torch_npu._ops.registry import fused


@fused(
    "npu_advance_step_flashattn(Tensor(a!) input_tokens, Tensor sampled_token_ids, Tensor(b!) input_positions,"
    " Tensor(c!) seq_lens, Tensor(d!) slot_mapping, Tensor block_tables, int num_seqs, int num_queries,"
    " int block_size, *, Tensor? spec_token=None, Tensor? accepted_num=None) -> ()",
    chips=A2_AND_LATER,
    needs_values="positions within block_tables",
)
class AdvanceStep(FusedCall):
    input_tokens: Tensor
    sampled_token_ids: Tensor
    input_positions: Tensor
    seq_lens: Tensor
    slot_mapping: Tensor
    block_tables: Tensor
    num_seqs: int
    num_queries: int
    block_size: int
    spec_token: Tensor | None
    accepted_num: Tensor | None

    def check(self) -> None:
        seqs, queries, guesses = self.num_seqs, self.num_queries, self.spec_token
        require(self.block_size > 0, "block_size", "be positive", self.block_size)
        require(0 < queries <= seqs, "num_queries", f"be from 1 to num_seqs, {seqs}", queries)
        is_paired = (guesses is None) == (self.accepted_num is None)
        require(is_paired, "spec_token and accepted_num", "be given together", "one of them")
        if guesses is None:
            limit(queries < seqs, "num_queries", f"be below num_seqs, {seqs}, without spec_token", queries)
        else:
            require(queries == seqs, "num_queries", f"equal num_seqs, {seqs}, with spec_token", queries)
        width = 1 if guesses is None else 1 + guesses.shape[1:].numel()
        shapes = dict.fromkeys(("input_tokens", "input_positions", "seq_lens", "slot_mapping"), (seqs * width,))
        others: dict[str, tuple[int, ...]] = {
            "sampled_token_ids": (queries, width),
            "block_tables": (seqs, self.block_tables.shape[1:].numel()),
            "spec_token": (seqs, width - 1),
            "accepted_num": (seqs,),
        }
        for name, shape in (shapes | others).items():
            require_shape(name, getattr(self, name), shape)
            limit_dtype(name, getattr(self, name), [torch.int64])

    def shapes(self) -> None:
        return None

    def _split(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        require_within("the next positions", positions, 0, self.block_tables.shape[1] * self.block_size)
        return positions.long() // self.block_size, positions % self.block_size

    def compute(self) -> None:
        if self.spec_token is not None and self.accepted_num is not None:
            self._with_guesses(self.spec_token, self.accepted_num)
            return
        count, tables = self.num_queries, self.block_tables
        positions = self.seq_lens[:count].clone()
        columns, places = self._split(positions)
        if count > 1:
            note(
                "The card reads only the first row of block_tables, and adds the row's length for each later sequence.",
                "Give the sequences consecutive blocks, or work out slot_mapping yourself.",
                source="the op's page, and upstream's test_npu_advance_step_flashattn.py",
            )
        self.input_tokens[:count], self.input_positions[:count] = self.sampled_token_ids[:, 0], positions
        self.seq_lens[:count] += 1
        blocks = tables[0, columns] + tables.stride(0) * torch.arange(count)
        self.slot_mapping[:count] = blocks * self.block_size + places
        # As in upstream's test, only the rows of padding that fall to the first core are cleared.
        padding = slice(count, None, runtime.chip().cores.vector or 1)
        self.input_tokens[padding], self.input_positions[padding], self.slot_mapping[padding] = 0, 0, -1

    def _with_guesses(self, guesses: Tensor, accepted: Tensor) -> None:
        sampled = self.sampled_token_ids
        positions = self.input_positions.reshape(sampled.shape) + accepted[:, None] + 1
        columns, places = self._split(positions)
        # Rejected tokens are negative, and come last.
        last = sampled.gather(1, ((sampled >= 0).cumprod(1).sum(1, keepdim=True) - 1) % sampled.shape[1])
        self.input_tokens.copy_(torch.cat([last, guesses], 1).flatten())
        self.input_positions.copy_(positions.flatten())
        self.seq_lens.copy_(positions.flatten() + 1)
        self.slot_mapping.copy_((self.block_tables.gather(1, columns) * self.block_size + places).flatten())
