"""Each way to reach the other ranks from inside a pass, while one rank runs that pass alone."""

import common
import torch
from torch import distributed
from torch.distributed import _functional_collectives as functional
from torch.distributed import nn as differentiable
from torch.distributed.tensor import DTensor, Shard

from safelaunch.agent.runtime import peers

chosen = common.options()
if common.GPU:
    torch.cuda.set_device(common.DEVICE)
distributed.init_process_group("nccl" if common.GPU else "gloo")
mesh, own = distributed.init_device_mesh(common.DEVICE.type, (2,)), distributed.new_subgroups(1)[0]
one, two = (torch.ones(size, device=common.DEVICE) for size in (1, 2))
bound_early = distributed.all_reduce
WAYS = {
    "bound early": lambda: bound_early(one),
    "reduce_scatter": lambda: distributed.reduce_scatter_tensor(one, two),
    "all_to_all": lambda: distributed.all_to_all_single(two, two.clone()),
    "objects": lambda: distributed.all_gather_object([None, None], 1),
    "send": lambda: distributed.isend(one, 1),
    "barrier": distributed.barrier,
    "the group's method": lambda: distributed.group.WORLD.allreduce([one]),
    "functional": lambda: functional.all_reduce(one, "sum", distributed.group.WORLD),
    "differentiable": lambda: differentiable.all_gather(one),
    "DTensor": lambda: DTensor.from_local(one, mesh, [Shard(0)]).full_tensor(),
}
if not common.RANK:
    for name, way in WAYS.items():
        try:
            with peers.alone():
                way()
        except peers.CollectiveInPass:
            common.note(chosen, "refused", way=name, of=len(WAYS))
    with peers.alone():
        distributed.all_reduce(one, group=own)
distributed.all_reduce(one)
common.note(chosen, "end", total=float(one))
