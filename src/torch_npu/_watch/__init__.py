"""What observes the work on the device: capture, waits, hazards and the journal. Importing it connects the core."""

from torch_npu._core import native
from torch_npu._watch.callbacks import Callbacks

native.install(Callbacks)
