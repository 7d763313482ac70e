"""Data-parallel training under `torch.distributed`."""

import torch
from torch import Tensor, distributed


def get_rank_and_world_size() -> tuple[int, int]:
    """(0, 1) without a process group."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def sum_across_processes(tensors: list[Tensor]) -> list[Tensor]:
    """One all-reduce of all `tensors`, in the dtype of the last."""
    if get_rank_and_world_size()[1] == 1:
        return tensors
    flat = torch.cat([tensor.to(tensors[-1]).flatten() for tensor in tensors])
    distributed.all_reduce(flat)
    totals = flat.split([tensor.numel() for tensor in tensors])
    return [total.view(tensor.shape).to(tensor) for total, tensor in zip(totals, tensors, strict=True)]


def max_across_processes(value: int, device: torch.device) -> int:
    if get_rank_and_world_size()[1] == 1:
        return value
    tensor = torch.tensor(value, device=device)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor)


def broadcast_from_first_process(tensors: list[Tensor]) -> None:
    if get_rank_and_world_size()[1] > 1:
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), 0)
