"""Tiny random transformers models in local folders, with data and configs for them."""

import json

import torch

WORDS = ["<end>", "<unknown>", *"to be or not that is the question".split()]  # noqa: SIM905
VOCABULARY = 4200


class Sentences:
    """They differ in how many tokens have labels, so a mean of the ranks' means would be wrong."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        tokens = torch.randint(len(WORDS), (8,), generator=torch.Generator().manual_seed(index))
        return dict(input_ids=tokens, labels=tokens.masked_fill(torch.arange(8) > 1 + index % 7, -100))


class LongSentences(Sentences):
    """A rank's part of a batch is more than one chunk of the loss."""

    def __getitem__(self, index):
        tokens = torch.randint(VOCABULARY, (80,), generator=torch.Generator().manual_seed(index))
        return dict(input_ids=tokens, labels=tokens.masked_fill(torch.arange(80) < 5 * index, -100))


class Pictures:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        pixels = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index))
        return dict(pixel_values=pixels, labels=index % 3)


def write(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=len(WORDS), n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    gpt2 = transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(folder / "gpt2")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "words")
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3)
    transformers.ResNetForImageClassification(resnet).save_pretrained(folder / "resnet")
    # As large models come: in bf16, in several files, and with experts that are joined while they load.
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
    mixtral = transformers.MixtralConfig(vocab_size=VOCABULARY, num_local_experts=2, initializer_range=0.2, **sizes)
    transformers.MixtralForCausalLM(mixtral).bfloat16().save_pretrained(folder / "mixtral", max_shard_size="50KB")
    for name, samples in [("gpt2", "Sentences"), ("resnet", "Pictures"), ("mixtral", "LongSentences")]:
        data = dict(type=f"{__name__}:{samples}")
        config = dict(
            model=dict(type="huggingface", name=str(folder / name)),
            data=dict(train=data, val=data, batch_size=4, shuffle=False),
            optimizer=dict(type="adamw", lr=0.01, eps=1e-3),
            engine=dict(sync_bn=True),
            train=dict(steps=3),
            hooks=[dict(type="huggingface_folder")],
        )
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder
