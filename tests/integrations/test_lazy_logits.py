"""Language models give their own loss and gradient without all their logits, whatever they do to them on the way."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.integrations.test_huggingface import batch_of
from tests.integrations.tiny_transformers import VOCABULARY, LongSentences
from zerotrain.integrations.huggingface import HuggingFaceModel
from zerotrain.integrations.huggingface.lazy_logits import OutputLayer

transformers = pytest.importorskip("transformers")

SIZES = dict(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3)
GROUPED = dict(intermediate_size=8, num_key_value_heads=1, head_dim=8, pad_token_id=0, eos_token_id=1, bos_token_id=2)
MODELS = {
    "gpt2": {},
    "llama": GROUPED,
    "phi": GROUPED,
    "gemma2": GROUPED | dict(final_logit_softcapping=2.0),
    "cohere": GROUPED | dict(logit_scale=0.3),
    "granite": GROUPED | dict(logits_scaling=4.0),
    "opt": dict(ffn_dim=8, word_embed_proj_dim=16),
    "bloom": {},
    "mamba": dict(state_size=2),
    "bart": dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8),
}


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.numel = max(self.numel, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_the_gradient_are_the_librarys(kind, tmp_path, caplog):
    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    )
    plain.save_pretrained(tmp_path)
    ours, batch = HuggingFaceModel(str(tmp_path)).train(), batch_of(LongSentences(), range(4))
    torch.manual_seed(1)
    (expected := plain.train()(**batch, use_cache=False).loss).backward()
    torch.manual_seed(1)
    with LargestTensor() as largest:
        (loss := ours(batch)).backward()
    assert largest.numel <= 128 * VOCABULARY and "zerotrain" not in caplog.text
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (ours, plain)))
    assert isinstance(ours.predict(batch).logits, torch.Tensor)


LABELS = torch.arange(6)
USES = {
    "shifted": (False, lambda z: F.cross_entropy(z[..., :-1, :].contiguous().view(-1, 7), LABELS[:4])),
    "sum": (False, lambda z: F.cross_entropy(2 * z.reshape(6, z.size(-1)).float(), LABELS, reduction="sum")),
    "ignored": (False, lambda z: torch.nn.CrossEntropyLoss(ignore_index=2)(z[:, 1:].reshape(-1, 7), LABELS[:4])),
    "smoothed": (True, lambda z: F.cross_entropy(z.view(-1, 7), LABELS, label_smoothing=0.1)),
    "weighted": (True, lambda z: F.cross_entropy(z.view(-1, 7), LABELS, torch.arange(7.0))),
    "soft": (True, lambda z: F.cross_entropy(z.view(-1, 7), torch.eye(7)[:6])),
    "some classes": (True, lambda z: F.cross_entropy(z[..., :6].reshape(-1, 6), LABELS)),
    "biased": (True, lambda z: F.cross_entropy((z + torch.arange(7.0)).view(-1, 7), LABELS)),
    "penalised": (True, lambda z: F.cross_entropy(z.view(-1, 7), LABELS) + z.logsumexp(-1).square().mean()),
    "masked": (True, lambda z: (z.masked_fill_(z > 0.5, 0), F.cross_entropy(z.view(-1, 7) / 2, LABELS))[1]),
}


@pytest.mark.parametrize("name", USES)
def test_any_other_use_gets_the_real_logits_and_a_warning(name, caplog):
    torch.manual_seed(0)
    layer, hidden, (needs_all, use) = torch.nn.Linear(4, 7), torch.randn(2, 3, 4), USES[name]
    expected = use(layer(hidden))
    layer.forward = OutputLayer(layer)
    with layer.forward.deferring():
        torch.testing.assert_close(use(layer(hidden)), expected)
    assert ("holds all of them" in caplog.text) == needs_all
