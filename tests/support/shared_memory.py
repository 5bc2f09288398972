"""Two methods of one model, which share its buffers."""

import torch
from torch import nn


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)
        self.register_buffer("rows", torch.zeros(5, 4))
        self.register_buffer("gain", torch.tensor(2.0))


class Write(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def forward(self, x, at):
        self.memory.rows.index_copy_(0, at, self.memory.mix(x))
        return self.memory.gain.add_(1) * 1


class Read(Write):
    def forward(self):
        return self.memory.mix(self.memory.rows) * self.memory.gain
