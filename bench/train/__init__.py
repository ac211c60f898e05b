"""`accl bench train`: real models under DDP, FSDP2 and HSDP, beside other backends."""
