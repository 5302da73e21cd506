"""TorchRL's prioritized buffer, given ready-made TensorDicts. Its tree is private to a process."""

import torch
from tensordict import TensorDict
from torchrl import data

from .serving import ADD, ALPHA, BATCH, BETA, CAPACITY, ERRORS, EXTEND, LEARN, serve, vector_rows

torch.set_num_threads(1)
buffer = data.PrioritizedReplayBuffer(
    alpha=ALPHA, beta=BETA, storage=data.LazyTensorStorage(CAPACITY), batch_size=BATCH
)
buffer.extend(TensorDict(vector_rows(CAPACITY), [CAPACITY]))
many, errors = TensorDict(vector_rows(64), [64]), torch.as_tensor(ERRORS).float()
one = many[0]

serve(
    "torchrl",
    {
        ADD: lambda: buffer.add(one),
        EXTEND: lambda: buffer.extend(many),
        LEARN: lambda: buffer.update_priority(buffer.sample(return_info=True)[1]["index"], errors),
    },
)
