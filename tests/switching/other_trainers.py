"""Trains with ColossalAI's Booster and with transformers' Trainer. Each saves on the way, and leaves its last weights.

python -m tests.switching.other_trainers booster|trainer RANKS OUT
"""

import functools
import os
import sys
from pathlib import Path

import torch
from torch.nn import functional as F

from tests.contract.cases import values_of
from tests.launch import free_port
from tests.switching.ds_script import BATCH, SAVED_AT, STEPS, Net, samples
from zerotrain.config.read.resolving import check_config
from zerotrain.runtime.mesh import ranks
from zerotrain.session import run_on_new_ranks

LORA = dict(r=2, lora_alpha=6, task_type="CAUSAL_LM", target_modules=["c_attn", "wte"], modules_to_save=["ln_f"])
DS_CONFIG = dict(
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
    zero_optimization=dict(stage=2, reduce_bucket_size=100, allgather_bucket_size=100),
)
TRAINERS = {
    "full": dict(lr_scheduler_type="cosine", warmup_steps=4, weight_decay=0.2, max_grad_norm=0.5),
    "lora": dict(),
    "on_deepspeed": dict(weight_decay=0.2, warmup_steps=2, deepspeed=DS_CONFIG),
}


def used_net():
    """ColossalAI takes no parameter that a step leaves out."""
    model = Net()
    del model.unused
    return model


def two_groups(model, cls=torch.optim.AdamW):
    """No rule could guess these."""
    groups = [dict(params=model.head.parameters(), lr=0.03), dict(params=model.body.parameters())]
    return cls(groups, lr=0.01, eps=1e-4, weight_decay=0.1)


def by_booster(out):
    from colossalai.booster import Booster, plugin
    from colossalai.nn.optimizer import HybridAdam

    from zerotrain.engine.backends.colossalai.cpu import adapt_to_cpu
    from zerotrain.engine.backends.colossalai.hybrid_adam import hybrid_adam

    adapt_to_cpu()
    hybrid_adam()
    low_level = functools.partial(plugin.LowLevelZeroPlugin, stage=2, precision="fp32", overlap_communication=False)
    gemini = functools.partial(plugin.GeminiPlugin, precision="bf16", enable_async_reduce=False, min_chunk_size_m=1e-3)
    plugins = dict(ddp=plugin.TorchDDPPlugin, zero=low_level, zero_in_shards=low_level, gemini=gemini)
    for name, make_plugin in plugins.items():
        torch.manual_seed(0)
        model = used_net()
        if name == "ddp":
            optimizer = two_groups(model)
        else:
            cls = HybridAdam if name == "gemini" else torch.optim.AdamW
            # Gemini cannot save an optimizer that has a frozen parameter.
            parameters = [p for p in model.parameters() if p.requires_grad or name != "gemini"]
            optimizer = cls(parameters, lr=0.02, eps=1e-4, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
        booster = Booster(plugin=make_plugin())
        model, optimizer, _, _, scheduler = booster.boost(model, optimizer, lr_scheduler=scheduler)
        in_shards = name in ("zero_in_shards", "gemini")
        for step, rows in enumerate(torch.arange(STEPS * BATCH).view(STEPS, ranks.size(), -1), 1):
            x, y = samples()[rows[ranks.rank()]]
            booster.backward(F.mse_loss(model(x).float(), y), optimizer)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step == SAVED_AT:
                (out / name).mkdir(exist_ok=True)
                paths = ["modeling", "optimizer"] if in_shards else ["model.pt", "optimizer.pt"]
                booster.save_model(model, str(out / name / paths[0]), shard=in_shards)
                booster.save_optimizer(optimizer, str(out / name / paths[1]), shard=in_shards)
                booster.save_lr_scheduler(scheduler, str(out / name / "lr_scheduler"))
        booster.save_model(model, str(out / f"{name}.pt"))


def texts():
    tokens = torch.randint(30, (STEPS * 4, 6), generator=torch.Generator().manual_seed(1))
    # For GPT-2, the Trainer would count the first label too, which no token predicts.
    return [dict(input_ids=row, labels=torch.cat([torch.tensor([-100]), row[1:]])) for row in tokens]


def language_model(out, lora=False):
    """Its norms' names do not say what they are."""
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(Path(out) / "base")
    return peft.get_peft_model(model, peft.LoraConfig(**LORA)) if lora else model


def by_trainer(out):
    import deepspeed
    import transformers

    # It would compile a collective that leaves its files in /dev/shm.
    deepspeed.ops._probe_compatible_ops = lambda: {"deepspeed_shm_comm": False}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    torch.manual_seed(0)
    sizes = dict(n_embd=8, n_layer=2, n_head=2, n_positions=8, vocab_size=30, tie_word_embeddings=False)
    no_dropout = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout)).save_pretrained(out / "base")
    for name, own in TRAINERS.items():
        settings = dict(max_steps=STEPS, save_steps=SAVED_AT, learning_rate=0.01, adam_epsilon=1e-4, **own)
        quiet = dict(use_cpu=True, report_to=[], disable_tqdm=True, per_device_train_batch_size=4)
        model = language_model(out, lora=name == "lora")
        InOrder(model, transformers.TrainingArguments(out / name, **settings, **quiet), train_dataset=texts()).train()
        torch.save(model.state_dict(), out / f"{name}.pt")


if __name__ == "__main__":
    trainer, count, out = sys.argv[1:]
    if trainer == "trainer":
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
        )
        by_trainer(Path(out))
    else:
        launch = check_config(values_of("adamw", backend="colossalai", timeout=200))
        sys.exit(run_on_new_ranks(lambda _config: by_booster(Path(out)), launch, int(count)))
