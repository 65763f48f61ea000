"""Whole training steps of published models, with random weights."""

from dataclasses import replace

from arcweld.bench._step.suite import StepSuite, Training

QWEN3_1_7B = {
    "model_type": "qwen3",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
QWEN2_5_1_5B = {
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
QWEN2_5_0_5B = QWEN2_5_1_5B | {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14}
LLAMA_3_2_3B = {
    "model_type": "llama",
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
GPT_OSS_20B = {"model_type": "gpt_oss"}  # The default config has its widths.
VOCAB = 151_936
LORA = Training(lora_rank=16)
CHECKPOINTING = Training(checkpointing=True)
GRAPH = Training(cuda_graph=True)

qwen3_step = StepSuite(
    "qwen3",
    QWEN3_1_7B,
    dims=["B", "S", "layers", "V"],
    shapes=[(2, 4096, 28, VOCAB), (4, 4096, 28, VOCAB)],
    cpu_shapes=[(1, 128, 1, 8192)],
)
qwen3_8b_step = replace(qwen3_step, model_name="qwen3_8b", config=QWEN3_8B, shapes=[(4, 4096, 12, VOCAB)])
qwen3_step_lora16 = replace(qwen3_step, training=LORA, shapes=qwen3_step.shapes[1:])
qwen3_8b_step_lora16 = replace(qwen3_8b_step, training=LORA)
# Other widths, at token counts that fill no tile.
qwen2_step = replace(qwen3_step, model_name="qwen2", config=QWEN2_5_1_5B, shapes=[(4, 3000, 28, VOCAB)])
llama_step = replace(qwen3_step, model_name="llama", config=LLAMA_3_2_3B, shapes=[(3, 3000, 28, 128_256)])
# Every fourth layer has attention, and the others a gated delta net.
qwen3_5_step = replace(qwen3_step, model_name="qwen3_5", config=QWEN3_5_4B, shapes=[(2, 4096, 8, 248_320)])
qwen3_moe_step = StepSuite(
    "qwen3_moe",
    QWEN3_30B_A3B,
    dims=["B", "S", "layers", "V", "E"],
    shapes=[(4, 4096, 4, VOCAB, 128)],
    cpu_shapes=[(1, 128, 1, 8192, 8)],
)
gpt_oss_step = StepSuite(
    "gpt_oss",
    GPT_OSS_20B,
    dims=qwen3_moe_step.dims,
    shapes=[(2, 4096, 4, 201_088, 32)],
    cpu_shapes=[(1, 32, 1, 1024, 4)],
)
qwen3_step_checkpointed = replace(qwen3_step, training=CHECKPOINTING, shapes=qwen3_step.shapes[1:])
# So few tokens that the host's time decides.
qwen3_step_lora16_checkpointed = replace(qwen3_step, training=LORA | CHECKPOINTING, shapes=[(1, 512, 28, VOCAB)])
qwen2_small_step = replace(qwen3_step, model_name="qwen2_small", config=QWEN2_5_0_5B, shapes=[(1, 1024, 24, VOCAB)])
qwen3_step_lora16_checkpointed_graphed, qwen2_small_step_graphed = (
    replace(suite, training=suite.training | GRAPH) for suite in (qwen3_step_lora16_checkpointed, qwen2_small_step)
)
