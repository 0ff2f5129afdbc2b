"""LoRA adapters: their files, and their places on the device."""
