// The architectures whose logits our tests compare with stock's. For any other, mask_check.h checks each batch's masks.
#pragma once

#include <string>
#include <string_view>

namespace ggml_paged {

// A space stands before and after each name.
constexpr std::string_view known_architectures =
    " afmoe arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 beam bloom chatglm clover_moe codeshell cogvlm"
    " cohere2 cohere2moe command-r dbrx deci deepseek deepseek2 deepseek32 deepseek4 deepseek41 domynedge dots1"
    " dots3note dream ernie4_5 ernie4_5-moe exaone exaone-moe exaone4 falcon falcon-h1 flint gemma gemma2 gemma3"
    " gemma4 glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptneox granite granite_swa granitehybrid granitemoe grok"
    " grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4 inkling2 internlm2 jais jais2 jamba"
    " k2-horizon kimi-k3 kimi-k31 kimi-linear kolibri1 laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama llama4"
    " maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm minicpm3 minimax-01 minimax-m2"
    " minimax-m3 mistral-large4 mistral3 mistral4 moshi mpt muse-glimmer muse-spark nanbeige nemotron nemotron_h"
    " nemotron_h_moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3"
    " pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl qwen3vlmoe"
    " qwen4exp refact ricursive rnd1 seed_oss smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 talkie"
    " xing4_0 xverse zaya1 zonos3"
    " ";

inline bool is_known_architecture(const std::string & name) {
    return known_architectures.find(" " + name + " ") != std::string_view::npos;
}

} // namespace ggml_paged
