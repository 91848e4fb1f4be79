"""The architectures of transformers."""

import copy
import functools
import inspect

from tests.zoo import tasks
from tests.zoo.architecture import Architecture


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# The configs have many names for the same size. Each takes those that it knows.
_SMALL = (
    _each(32, "hidden_size d_model n_embd dim emb_dim")
    | _each(48, "intermediate_size hidden_dim d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size")
    | _each(2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers")
    | _each(4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads")
    | _each(8, "head_dim d_head d_kv state_size")
    | _each(64, "max_position_embeddings n_positions")
    | _each(16, "embedding_size moe_intermediate_size shared_expert_intermediate_size")
    # So many that a rank's few tokens leave some of them idle.
    | _each(16, "num_experts num_local_experts n_routed_experts")
    | dict(num_experts_per_tok=2, num_key_value_heads=2, image_size=32, patch_size=8, vocab_size=tasks.WORDS)
    | dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2, use_cache=False)
)
_ALWAYS = dict(num_labels=tasks.CLASSES, decoder_start_token_id=1)
_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
_TEXT = _TOWER | dict(vocab_size=tasks.WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_TOWERS = dict(text_config=_TEXT, vision_config=_TOWER | dict(image_size=32, patch_size=8))
_ROUTED = dict(output_router_logits=True)
_WAVES = dict(conv_dim=(16, 16), conv_stride=(5, 4), conv_kernel=(10, 4), num_hidden_layers=3, layerdrop=0.3)
_WAVES |= dict(num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, mask_time_length=2)
_WAVES |= dict(ctc_loss_reduction="mean")
_SPECTRA = dict(max_source_positions=16, max_target_positions=16, encoder_layerdrop=0.3, decoder_layerdrop=0.3)
_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_RESNET = dict(model_type="resnet", embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, layer_type="basic")
_SWIN = dict(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 2, 4], window_size=2, patch_size=2)
_DETR = dict(backbone_config=_RESNET | dict(out_features=_STAGES[-1:]), num_queries=6, auxiliary_loss=True)
_TOP_THREE = dict(backbone_config=_RESNET | dict(out_features=_STAGES[1:]), num_queries=6)

# By family: the name, the class, the task, and its own settings.
# fmt: off
_TABLE = {
    "encoder": [
        ("bert", "BertForMaskedLM", tasks.LANGUAGE, {}),
        ("roberta", "RobertaForSequenceClassification", tasks.SENTENCES, {}),
        ("albert", "AlbertForMaskedLM", tasks.LANGUAGE, {}),
        ("distilbert", "DistilBertForQuestionAnswering", tasks.SPANS, dict(num_labels=2)),
        ("electra", "ElectraForTokenClassification", tasks.TOKENS, {}),
        ("deberta_v2", "DebertaV2ForMaskedLM", tasks.LANGUAGE,
            dict(relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8, norm_rel_ebd="layer_norm")),
        ("mpnet", "MPNetForMaskedLM", tasks.LANGUAGE, {}),
        ("modernbert", "ModernBertForMaskedLM", tasks.LANGUAGE, dict(local_attention=8)),
        ("longformer", "LongformerForTokenClassification", tasks.TOKENS, dict(attention_window=4)),
        ("mobilebert", "MobileBertForMaskedLM", tasks.LANGUAGE,
            dict(intra_bottleneck_size=16, num_feedforward_networks=2)),
        ("funnel", "FunnelForTokenClassification", tasks.TOKENS, dict(block_sizes=[1, 1])),
        ("xlnet", "XLNetForSequenceClassification", tasks.SENTENCES, {}),
        ("fnet", "FNetForMaskedLM", tasks.UNPADDED, {}),
        # Little of the gradient gets through a quantised layer.
        ("ibert", "IBertForMaskedLM", tasks.LANGUAGE, dict(quant_mode=True, num_hidden_layers=1)),
    ],
    "decoder": [
        ("gpt2", "GPT2LMHeadModel", tasks.LANGUAGE, {}),
        ("llama", "LlamaForCausalLM", tasks.LANGUAGE, {}),
        ("gemma2", "Gemma2ForCausalLM", tasks.LANGUAGE, dict(sliding_window=8)),
        ("qwen3", "Qwen3ForCausalLM", tasks.LANGUAGE, dict(tie_word_embeddings=True)),
        ("gpt_neox", "GPTNeoXForCausalLM", tasks.LANGUAGE, {}),
        ("gptj", "GPTJForCausalLM", tasks.LANGUAGE, dict(rotary_dim=4)),
        ("opt", "OPTForCausalLM", tasks.LANGUAGE, dict(word_embed_proj_dim=16, num_hidden_layers=4, layerdrop=0.3)),
        ("bloom", "BloomForCausalLM", tasks.LANGUAGE, {}),
        ("falcon", "FalconForCausalLM", tasks.LANGUAGE, {}),
        # It seeds torch from the system in every layer, so no two runs would draw the same dropout.
        ("reformer", "ReformerModelWithLMHead", tasks.UNPADDED,
            dict(is_decoder=True, attn_layers=["local", "lsh"], attention_head_size=8, feed_forward_size=48)
            | dict(axial_pos_shape=(4, 4), axial_pos_embds_dim=(16, 16), num_buckets=2, hash_seed=0)
            | _each(4, "local_attn_chunk_length lsh_attn_chunk_length")
            | _each(0.0, "hidden_dropout_prob local_attention_probs_dropout_prob")),
    ],
    "encoder_decoder": [
        ("t5", "T5ForConditionalGeneration", tasks.TRANSLATION, {}),
        ("longt5", "LongT5ForConditionalGeneration", tasks.TRANSLATION,
            dict(encoder_attention_type="transient-global", local_radius=3, global_block_size=4)),
        ("bart", "BartForConditionalGeneration", tasks.TRANSLATION, dict(encoder_layerdrop=0.3, decoder_layerdrop=0.3)),
        ("marian", "MarianMTModel", tasks.TRANSLATION, {}),
        ("m2m100", "M2M100ForConditionalGeneration", tasks.TRANSLATION, {}),
        ("prophetnet", "ProphetNetForConditionalGeneration", tasks.TRANSLATION,
            _each(2, "num_encoder_layers num_encoder_attention_heads num_decoder_attention_heads")),
    ],
    "experts": [
        ("mixtral", "MixtralForCausalLM", tasks.LANGUAGE, _ROUTED),
        ("qwen2_moe", "Qwen2MoeForCausalLM", tasks.LANGUAGE, _ROUTED),
        ("deepseek_v3", "DeepseekV3ForCausalLM", tasks.LANGUAGE,
            dict(first_k_dense_replace=1, n_group=2, topk_group=1, num_key_value_heads=4)
            | _each(8, "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim")),
        ("gpt_oss", "GptOssForCausalLM", tasks.LANGUAGE, _ROUTED | dict(sliding_window=8)),
        ("granite_moe", "GraniteMoeForCausalLM", tasks.LANGUAGE, _ROUTED),
        ("switch", "SwitchTransformersForConditionalGeneration", tasks.TRANSLATION,
            _each(1, "num_sparse_encoder_layers num_sparse_decoder_layers")),
        ("nllb_moe", "NllbMoeForConditionalGeneration", tasks.TRANSLATION,
            _each(2, "encoder_sparse_step decoder_sparse_step") | dict(num_experts=4)),
    ],
    "state_space": [
        ("mamba", "MambaForCausalLM", tasks.LANGUAGE, {}),
        ("mamba2", "Mamba2ForCausalLM", tasks.LANGUAGE, dict(num_heads=8, n_groups=2, chunk_size=8)),
        ("falcon_mamba", "FalconMambaForCausalLM", tasks.LANGUAGE, {}),
        ("jamba", "JambaForCausalLM", tasks.LANGUAGE,
            dict(attn_layer_period=2, attn_layer_offset=1, mamba_d_state=8)),
        ("qwen3_next", "Qwen3NextForCausalLM", tasks.LANGUAGE,
            dict(layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, linear_num_value_heads=2)
            | _each(8, "linear_key_head_dim linear_value_head_dim")),
    ],
    "recurrent": [
        ("rwkv", "RwkvForCausalLM", tasks.UNPADDED, {}),
        # In eval mode it divides the weights of all but the first `rescale_every` blocks in place.
        ("rwkv_rescaled", "RwkvForCausalLM", tasks.UNPADDED, dict(rescale_every=1)),
        ("recurrent_gemma", "RecurrentGemmaForCausalLM", tasks.LANGUAGE, dict(num_hidden_layers=3)),
    ],
    "speech": [
        ("wav2vec2", "Wav2Vec2ForCTC", tasks.WAVES, _WAVES),
        ("wav2vec2_conformer", "Wav2Vec2ConformerForCTC", tasks.WAVES, _WAVES | dict(conv_depthwise_kernel_size=3)),
        ("hubert", "HubertForCTC", tasks.WAVES, _WAVES | dict(do_stable_layer_norm=True, feat_extract_norm="layer")),
        ("wavlm", "WavLMForCTC", tasks.WAVES, _WAVES | dict(num_buckets=16)),
        ("whisper", "WhisperForConditionalGeneration", tasks.SPECTRA, _SPECTRA | dict(num_mel_bins=8)),
        ("speech_to_text", "Speech2TextForConditionalGeneration", tasks.FRAMES,
            _SPECTRA | dict(input_feat_per_channel=8, conv_channels=16)),
    ],
    "vision": [
        ("beit", "BeitForImageClassification", tasks.PICTURES, dict(use_shared_relative_position_bias=True)),
        ("swinv2", "Swinv2ForImageClassification", tasks.PICTURES, _SWIN),
        ("dinov2", "Dinov2ForImageClassification", tasks.PICTURES, {}),
        ("vit_mae", "ViTMAEForPreTraining", tasks.UNLABELLED, {f"decoder_{key}": n for key, n in _TOWER.items()}),
    ],
    "multimodal": [
        ("clip", "CLIPModel", tasks.CAPTIONS, _TOWERS | dict(projection_dim=16)),
        ("siglip", "SiglipModel", tasks.CAPTIONS, _TOWERS),
    ],
    "detection": [
        ("detr", "DetrForObjectDetection", tasks.QUERIED_BOXES, _DETR),
        ("conditional_detr", "ConditionalDetrForObjectDetection", tasks.QUERIED_BOXES, _DETR),
        ("deformable_detr", "DeformableDetrForObjectDetection", tasks.QUERIED_BOXES,
            _TOP_THREE | dict(num_feature_levels=3, with_box_refine=True, auxiliary_loss=True)),
        ("rt_detr", "RTDetrForObjectDetection", tasks.QUERIED_BOXES,
            _TOP_THREE | dict(encoder_in_channels=[16, 16, 32], encoder_hidden_dim=32, decoder_in_channels=[32] * 3)
            | dict(encoder_layers=1, num_denoising=6)),
        ("yolos", "YolosForObjectDetection", tasks.QUERIED_BOXES, dict(image_size=[64, 64], num_detection_tokens=6)),
    ],
    "segmentation": [
        ("segformer", "SegformerForSemanticSegmentation", tasks.PIXELS,
            dict(depths=[1] * 4, hidden_sizes=[8, 8, 16, 16], num_attention_heads=[2] * 4, decoder_hidden_size=16)),
        ("upernet", "UperNetForSemanticSegmentation", tasks.PIXELS,
            dict(backbone_config=_RESNET | dict(out_features=_STAGES))
            | dict(auxiliary_in_channels=16, auxiliary_channels=8, pool_scales=[2, 3])),
        ("mask2former", "Mask2FormerForUniversalSegmentation", tasks.MASKS,
            dict(backbone_config=_SWIN | dict(model_type="swin", image_size=64, patch_size=4, out_features=_STAGES))
            | _each(32, "feature_size mask_feature_size hidden_dim encoder_feedforward_dim dim_feedforward")
            | dict(encoder_layers=1, decoder_layers=3, num_queries=6, train_num_points=32)),
    ],
}
# fmt: on


def _make(settings, model_class):
    known = inspect.signature(model_class.config_class).parameters
    small = {key: value for key, value in _SMALL.items() if key in known}
    # Some configs take the dicts inside theirs apart.
    return model_class(model_class.config_class(**copy.deepcopy(_ALWAYS | small | settings)))


ARCHITECTURES = [
    Architecture(name, family, f"transformers:{source}", functools.partial(_make, settings), task)
    for family, rows in _TABLE.items()
    for name, source, task, settings in rows
]
