"""Running fused graphs: wb.fuse and the torch.compile backend."""
