"""Run as a program, it writes a tiny Llama into a folder: in bf16, and already in 4 bits."""

import sys
from pathlib import Path

import torch
import transformers

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2, vocab_size=50)
    config = transformers.LlamaConfig(**sizes, attention_bias=True, tie_word_embeddings=True, initializer_range=0.1)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "bf16")
    codes = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "bf16", quantization_config=codes)
    model.save_pretrained(folder / "doubled")
