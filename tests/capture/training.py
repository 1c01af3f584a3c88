"""A small data-parallel training run on the CPU, which knows nothing of graphjson."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, batch_first=True)
model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 3))
for _ in range(2):
    with torch.autocast("cpu"):
        loss = (model(torch.randn(2, 32, 64)) * torch.randn(2, 32, 64)).sum()
    loss.backward()
dist.destroy_process_group()
