"""Fine-tuning of vision-language and language models from transformers."""
