"""The recurrent ops take the options of PyTorch's layers, and do not read them."""

from torch_npu._ops.checks import note


def note_one_plain_layer(num_layers: int, dropout: float, bidirectional: bool, batch_first: bool) -> None:
    if num_layers > 1 or dropout or bidirectional or batch_first:
        text = "The card runs one layer, time first, whatever num_layers, dropout, bidirectional and batch_first say."
        note(text, "Use torch.nn.LSTM or torch.nn.GRU.")
