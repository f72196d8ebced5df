"""The files of `torch.save`."""
