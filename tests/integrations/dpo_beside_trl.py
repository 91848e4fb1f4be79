"""Gives the same rows and weights to TRL's DPOTrainer and to zerotrain. TRL changes transformers, so it runs apart."""

import math
import sys
from pathlib import Path

import datasets
import peft
import torch
import transformers

from benchmarks.harness.peers.trl_library import import_trl
from tests.integrations.preference_pairs import LORA, as_messages, text_rows, write_model, write_rows
from zerotrain.integrations.huggingface.dpo import DPO
from zerotrain.integrations.huggingface.preferences import Preferences

# It cuts some answers, and leaves out a prompt.
MAX_LENGTH = 13
REWARDS = dict(
    chosen_reward="chosen", rejected_reward="rejected", reward_margin="margins", reward_accuracy="accuracies"
)


def compare(folder, rows, lora, **settings):
    trl = import_trl()
    name = str(folder / "model")
    fixed = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], pad_to_multiple_of=None)
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        args=trl.DPOConfig(str(folder / "out"), max_length=MAX_LENGTH, **fixed, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        peft_config=peft.LoraConfig(**lora) if lora else None,
    )
    theirs = trainer.model.get_base_model() if lora else trainer.model
    ours = DPO(name, lora=lora, **settings).train()
    trained = {key: weight for key, weight in theirs.named_parameters() if weight.requires_grad}
    # At the start, the loss is the same whatever is computed.
    with torch.no_grad():
        for key, weight in trained.items():
            ours.get_parameter(key).copy_(weight.add_(0.2 * torch.randn_like(weight)))

    path = write_rows(folder / f"{settings['loss_type']}_{bool(lora)}.jsonl", rows)
    data = Preferences(path, name, MAX_LENGTH, val_fraction=0)
    batch = data.collate(list(data))
    their_batch = trainer.data_collator(list(trainer.train_dataset))
    assert 1 < len(data) < len(rows)
    for key, tensor in batch.items():
        assert torch.equal(tensor.transpose(0, 1).flatten(0, 1), their_batch[key]), key

    expected = trainer.compute_loss(trainer.model.train(), their_batch)
    found = ours(batch)
    assert abs(expected.item() - math.log(2)) > 1e-3
    torch.testing.assert_close(found["loss"], expected, rtol=1e-5, atol=1e-6)
    for key, their_key in REWARDS.items():
        assert abs(found[key].item() - trainer._metrics["train"][f"rewards/{their_key}"][-1]) < 1e-5, key
    gradients = torch.autograd.grad(found["loss"], [ours.get_parameter(key) for key in trained])
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, list(trained.values())), rtol=1e-4, atol=1e-5)
    print(f"{settings}: {found['loss'].item():.7f} equals TRL's {expected.item():.7f}")


def main(folder):
    write_model(folder / "model")
    texts = text_rows(12)
    messages = list(map(as_messages, texts))
    compare(folder, texts, None, loss_type="sigmoid")
    compare(folder, messages, LORA, loss_type="sigmoid", beta=0.3)
    compare(folder, messages, None, loss_type="ipo", beta=0.5)
    compare(folder, texts, LORA | dict(modules_to_save=["model.norm"]), loss_type="hinge", beta=1.0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
