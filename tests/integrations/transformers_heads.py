"""Tiny task heads, each with four samples whose two halves differ in how many labels they have."""

from typing import NamedTuple

import torch
from torch.utils.data import default_collate

TEXT = dict(vocab_size=12, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
LLAMA = dict(TEXT, num_key_value_heads=2, pad_token_id=0)
BART = dict(vocab_size=12, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=16, decoder_ffn_dim=16)
T5 = dict(vocab_size=12, d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
VIT = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
)
MAE = dict(VIT, decoder_hidden_size=16, decoder_intermediate_size=16, decoder_num_hidden_layers=1)
SWIN = dict(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2, encoder_stride=8)
WAVES = dict(TEXT, conv_dim=[8], conv_stride=[20], conv_kernel=[20], num_conv_pos_embeddings=4, mask_time_prob=0.0)
SEGFORMER = dict(hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8)
STAGES = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4)
RESNET, LAST_THREE = dict(STAGES, out_indices=[1, 2, 3, 4]), dict(STAGES, out_indices=[2, 3, 4])
LAYERS = dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=16, decoder_ffn_dim=16, num_queries=4)
DETR = dict(LAYERS, backbone_config=RESNET, num_labels=3, auxiliary_loss=True)
RT_DETR = dict(DETR, backbone_config=LAST_THREE, encoder_in_channels=[8, 16, 16], encoder_hidden_dim=32)
RT_DETR |= dict(decoder_in_channels=[32] * 3)
MASKS = dict(backbone_config=RESNET, num_labels=3, mask_feature_size=32)
MASK2FORMER = dict(MASKS, feature_size=32, hidden_dim=32, encoder_layers=1, decoder_layers=2, num_queries=4)
MASK2FORMER |= dict(encoder_feedforward_dim=16, dim_feedforward=16, train_num_points=16)
MASKFORMER = dict(MASKS, fpn_feature_size=32, decoder_config=dict(LAYERS, model_type="detr", backbone_config=RESNET))


def ids(*shape):
    return torch.randint(3, 12, shape)


def first(count, labels, ignored=-100):
    return labels.masked_fill(torch.arange(labels.shape[-1]) >= count, ignored)


def tokens(i):
    return dict(input_ids=ids(8), labels=first(2 + 2 * i, ids(8) % 3))


def sentence(label):
    return lambda i: dict(input_ids=ids(8), labels=label(i))


def picture(**fields):
    return lambda i: dict(pixel_values=torch.randn(3, 32, 32), **{name: make(i) for name, make in fields.items()})


def sound(label):
    return lambda i: dict(input_values=torch.randn(400), labels=label(i))


def category(i):
    return [-100, 0, 1, 2][i]


def span(i):
    return dict(input_ids=ids(8), start_positions=[1, 2, 3, 8][i], end_positions=[20, 8, 4, 5][i])


def choices(i):
    return dict(input_ids=ids(3, 8), labels=category(i))


def pixels(classes, ignored=255):
    return picture(labels=lambda i: first(4 + 8 * i, ids(32, 32) % classes, ignored))


def boxes(*counts):
    def objects(i):
        places, masks = 0.2 + 0.4 * torch.rand(counts[i], 4), (ids(counts[i], 32, 32) % 2).float()
        return dict(class_labels=ids(counts[i]) % 3, boxes=places, masks=masks)

    return picture(labels=objects)


def pair(i):
    return dict(input_ids=ids(8), pixel_values=torch.randn(3, 32, 32))


# The last image has more objects than the model has queries.
CROWD, HALF_EMPTY = boxes(1, 0, 2, 5), boxes(0, 0, 2, 3)
REGIONS = picture(mask_labels=lambda i: (ids(1 + i, 32, 32) % 2).float(), class_labels=lambda i: ids(1 + i) % 3)
SPEECH = sound(lambda i: first(1 + i, ids(4)))
THREE = dict(num_labels=3)


class Case(NamedTuple):
    architecture: str
    settings: dict
    sample: object


DPT = dict(VIT, num_hidden_layers=4, backbone_out_indices=[0, 1, 2, 3], neck_hidden_sizes=[8] * 4, fusion_hidden_size=8)

EXACT = {
    "causal": Case("LlamaForCausalLM", LLAMA, tokens),
    "causal, shifted by the user": Case("BartForCausalLM", BART, tokens),
    "causal, with shift_labels": Case(
        "LlamaForCausalLM", LLAMA, lambda i: dict(tokens(i), shift_labels=first(8 - 2 * i, ids(8)))
    ),
    "experts": Case("MixtralForCausalLM", dict(LLAMA, num_local_experts=2), tokens),
    "masked": Case("BertForMaskedLM", TEXT, tokens),
    "seq2seq": Case("T5ForConditionalGeneration", T5, tokens),
    "token": Case("BertForTokenClassification", TEXT | THREE, tokens),
    "sequence": Case("BertForSequenceClassification", TEXT | THREE, sentence(category)),
    "sequence, of a decoder": Case("LlamaForSequenceClassification", LLAMA | THREE, sentence(category)),
    "multi-label": Case("BertForSequenceClassification", TEXT | THREE, sentence(lambda i: (ids(3) % 2).float())),
    "regression": Case("BertForSequenceClassification", dict(TEXT, num_labels=1), sentence(lambda i: torch.randn(()))),
    "question answering": Case("BertForQuestionAnswering", TEXT, span),
    "multiple choice": Case("BertForMultipleChoice", TEXT, choices),
    "next sentence": Case("BertForNextSentencePrediction", TEXT, sentence(lambda i: min(category(i), 1))),
    "CTC, sum": Case("Wav2Vec2ForCTC", dict(WAVES, ctc_loss_reduction="sum"), SPEECH),
    "CTC, mean": Case("Wav2Vec2ForCTC", dict(WAVES, ctc_loss_reduction="mean"), SPEECH),
    "audio": Case("Wav2Vec2ForSequenceClassification", WAVES | THREE, sound(category)),
    "frames": Case("Wav2Vec2ForAudioFrameClassification", WAVES | THREE, sound(lambda i: torch.eye(3)[ids(20) % 3])),
    "image": Case("ViTForImageClassification", VIT | THREE, picture(labels=category)),
    "masked image": Case(
        "ViTForMaskedImageModeling",
        dict(VIT, encoder_stride=8),
        picture(bool_masked_pos=lambda i: torch.arange(16) <= 4 * i),
    ),
    "masked image, in windows": Case(
        "SwinForMaskedImageModeling", SWIN, picture(bool_masked_pos=lambda i: torch.arange(64) <= 16 * i)
    ),
    "masked autoencoder": Case("ViTMAEForPreTraining", MAE, picture(noise=lambda i: torch.rand(16))),
    "semantic": Case("SegformerForSemanticSegmentation", SEGFORMER | THREE, pixels(3)),
    "semantic, ignoring 0": Case(
        "SegformerForSemanticSegmentation", dict(SEGFORMER | THREE, semantic_loss_ignore_index=0), pixels(3, 0)
    ),
    "semantic, binary": Case("SegformerForSemanticSegmentation", dict(SEGFORMER, num_labels=1), pixels(2)),
    "semantic, with a second head": Case(
        "UperNetForSemanticSegmentation",
        dict(THREE, backbone_config=RESNET, hidden_size=8, auxiliary_in_channels=16, auxiliary_channels=8),
        pixels(3),
    ),
    "semantic, with BatchNorm": Case("DPTForSemanticSegmentation", DPT | THREE, pixels(3)),
}
# The library matches queries to objects with scipy.
MATCHED = {
    "DETR": Case("DetrForObjectDetection", DETR, CROWD),
    "DETR, half without objects": Case("DetrForObjectDetection", DETR, HALF_EMPTY),
    "DETR, with masks": Case("DetrForSegmentation", dict(DETR, d_model=128, auxiliary_loss=False), boxes(1, 1, 2, 3)),
    "YOLOS": Case("YolosForObjectDetection", dict(VIT | THREE, image_size=[32, 32], num_detection_tokens=4), CROWD),
    "Conditional DETR": Case("ConditionalDetrForObjectDetection", DETR, CROWD),
    "Deformable DETR": Case("DeformableDetrForObjectDetection", dict(DETR, backbone_config=LAST_THREE), CROWD),
    "Deformable DETR, half without objects": Case(
        "DeformableDetrForObjectDetection", dict(DETR, backbone_config=LAST_THREE), HALF_EMPTY
    ),
    "Conditional DETR, half without objects": Case("ConditionalDetrForObjectDetection", DETR, HALF_EMPTY),
    "RT-DETR": Case("RTDetrForObjectDetection", dict(RT_DETR, num_denoising=0), CROWD),
    "MaskFormer": Case("MaskFormerForInstanceSegmentation", MASKFORMER, REGIONS),
    "Mask2Former": Case("Mask2FormerForUniversalSegmentation", MASK2FORMER, REGIONS),
}
REFUSED = {
    "contrastive": Case("CLIPModel", dict(text_config=TEXT, vision_config=VIT, projection_dim=8), pair),
    "load-balancing": Case(
        "MixtralForCausalLM",
        dict(LLAMA, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.1),
        tokens,
    ),
    "over different things": Case("BertForPreTraining", TEXT, lambda i: dict(tokens(i), next_sentence_label=i % 2)),
}
REFUSED_MATCHED = {
    "denoising": Case("RTDetrForObjectDetection", dict(RT_DETR, num_denoising=10), CROWD),
}
CASES = EXACT | MATCHED | REFUSED | REFUSED_MATCHED


class Samples(list):
    def __init__(self, case):
        torch.manual_seed(1)
        super().__init__(CASES[case].sample(i) for i in range(4))

    @staticmethod
    def collate(samples):
        columns = {name: [sample[name] for sample in samples] for name in samples[0]}
        lists = [name for name in columns if name.endswith("_labels") and name != "shift_labels"]
        lists += [name for name, column in columns.items() if isinstance(column[0], dict)]
        return {name: column if name in lists else default_collate(column) for name, column in columns.items()}
