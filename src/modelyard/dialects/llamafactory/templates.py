"""The names of LLaMA-Factory's templates."""

MULTIMODAL = """
    dots_ocr ernie_vl gemma3 gemma3n gemma4 gemma4n glm4_5v glm4v glm_ocr granite3_vision intern_s1
    intern_vl keye_vl kimi_vl lfm2_vl llama4 llava llava_next llava_next_llama3 llava_next_mistral
    llava_next_qwen llava_next_video llava_next_video_mistral llava_next_video_yi llava_next_yi
    mimo_vl minicpm_o minicpm_v minicpm_v_4_6 ministral3 mistral_small mllama moss_vl paligemma
    paligemma_chat pixtral qwen2_audio qwen2_omni qwen2_vl qwen2vl qwen3_5 qwen3_5_nothink qwen3_6
    qwen3_6_nothink qwen3_asr qwen3_omni qwen3_omni_nothink qwen3_vl qwen3_vl_nothink step3_vl
    video_llava yi_vl youtu_vl
"""
TEXT = """
    aeva aquila atom baichuan baichuan2 bailing bailing_v2 belle bluelm breeze chatglm2 chatglm3
    chatml_de codegeex2 codegeex4 cohere cpm cpm3 cpm4 dbrx deepseek deepseek3 deepseekcoder
    deepseekr1 ernie ernie_nothink exaone falcon falcon_h1 gemma gemma2 glm4 glm4_7 glm4_moe glmz1
    gpt_oss granite3 granite4 hunyuan hunyuan_small hy3 hy_dense_1_8b hy_dense_7b index intern
    intern2 lfm2 llama2 llama2_zh marco mimo mimo_v2 minimax1 minimax2 ministral mistral moonlight
    olmo openchat openchat-3.6 opencoder orion phi phi4 phi4_mini phi_small sailor seed_coder
    seed_oss skywork_o1 smollm smollm2 solar starchat telechat telechat2 xuanyuan xverse yayi yi
    youtu yuan zephyr ziya
"""
ALL = f"{MULTIMODAL} {TEXT}"
