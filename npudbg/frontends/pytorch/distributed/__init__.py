"""torch.distributed's backend `hccl`, as a translation onto the runtime's collectives."""
