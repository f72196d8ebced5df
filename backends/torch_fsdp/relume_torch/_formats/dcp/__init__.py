"""The folders of `torch.distributed.checkpoint`, whose chunks are archives of `torch.save`."""
