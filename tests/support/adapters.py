"""LoRA adapters, written by peft itself."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def saved_adapter(model, folder, seed=0, **config):
    """peft's model with a random adapter, and the adapter's folder."""
    torch.manual_seed(seed)
    # By default, every matrix of the layers. peft would take "all-linear" to mean experts too.
    names = [x for x, module in model.named_modules() if type(module) is torch.nn.Linear]
    usual = {"r": 6, "lora_alpha": 5, "init_lora_weights": False}
    usual["target_modules"] = "|".join(x for x in names if ".layer" in f".{x}")
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**usual | config)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted, folder
